"""What the client and the daemon share: errors, tensor specs, sealed memory and wire formats."""

__version__ = "0.1.0"
