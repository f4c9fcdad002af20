"""A live page for the browser: the daemon's cameras, events and load, and a place to try a photo."""
