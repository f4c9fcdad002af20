"""One description of a model, whatever file it came from and whatever runs it.

`description` has the records, and `operators` gives each operator its attributes, shape rule and cost. The
other modules work out shapes, ports, cost and integer results from those two.
"""
