"""Float models in each format. A format's modules import its runtime, so only the one that is needed is loaded."""
