"""The other end of Frigate's ZMQ detector."""
