"""Bindings of our C libraries. Private to tensord."""
