"""Emitters for what a quantized model leaves in float, and for the integers and truth values that index it."""
