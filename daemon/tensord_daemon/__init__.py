"""The daemon and its command line. Private to tensord."""
