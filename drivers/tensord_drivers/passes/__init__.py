"""Rewrites of a description. A pass takes a subgraph and returns another, with the same ports and results.

`settle_shapes` comes first. The others rely on what it has checked, and hold for every size of a dynamic shape.
"""
