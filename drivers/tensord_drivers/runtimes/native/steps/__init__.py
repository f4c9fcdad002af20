"""The engine's steps and the memory that they name. Nothing here knows of TFLite."""
