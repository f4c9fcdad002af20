"""The client of the tensord inference service."""
