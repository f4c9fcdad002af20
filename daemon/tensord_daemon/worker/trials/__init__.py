"""Looks at devices and at models that nobody has vouched for. Any of this may crash the process."""
