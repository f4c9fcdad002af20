"""What travels between a client and the daemon: control messages, run records, frame records and status."""
