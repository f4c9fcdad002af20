"""How the client reaches the daemon, and finds it again."""
