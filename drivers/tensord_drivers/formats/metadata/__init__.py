"""What a model's file tells beyond its ports: the statements in its metadata, and how its graph ends."""
