"""Subscribing to the daemon's cameras, and feeding one."""
