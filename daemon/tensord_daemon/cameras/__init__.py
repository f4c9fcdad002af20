"""Cameras and clips. `address` names one, and `sources`, which needs PyAV, reads its pictures."""
