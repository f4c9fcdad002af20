"""The file formats that tensord reads itself, one package for each."""
