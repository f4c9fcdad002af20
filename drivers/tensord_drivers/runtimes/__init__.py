"""The drivers that come with tensord, one package for each runtime."""
