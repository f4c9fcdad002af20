"""What a model wants and what its outputs mean: `studying` finds the facts, and `settling` weighs them."""
