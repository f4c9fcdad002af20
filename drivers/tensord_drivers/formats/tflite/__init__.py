"""The TFLite file format: reading, writing, metadata and cost. Needs no runtime."""
