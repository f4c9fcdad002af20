"""Other programs' protocols, served by processes that are ordinary clients of the daemon."""
