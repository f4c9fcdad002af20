"""How layers with weights become steps, and how those take over the work of the steps around them."""
