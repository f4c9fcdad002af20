"""Connections, what each owns, and what each may use."""
