"""The rules for fitting frames and reading outputs: the binding of native/vision/include/vision.h."""

from tensord_native import libraries

ffi, library = libraries.load("vision")
