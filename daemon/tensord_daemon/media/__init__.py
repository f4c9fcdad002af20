"""Photos and arrays in files, for the commands that feed them to a model. Clips are in `cameras.sources`."""
