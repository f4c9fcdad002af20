"""Models: tried, cached, shared, served by name, exported."""
