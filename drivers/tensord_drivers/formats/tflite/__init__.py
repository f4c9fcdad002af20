"""The TFLite file format: reading, writing and metadata. Needs no runtime."""
