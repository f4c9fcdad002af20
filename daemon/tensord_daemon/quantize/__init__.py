"""From a float model to an int8 one that still gives the same answers. docs/guide/quantizing.md describes it.

`job` takes the steps in order. `sources` and `feeding` turn the user's files into inputs, which `samples` keeps on
disk. `formats` reads and writes the model's file, and `layers` decides what in it becomes integers, over which
ranges. `running` runs a model in this process, `agreement` compares two, and `ranking` finds the layers that hurt.
"""
