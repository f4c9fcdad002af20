"""State that the worker keeps for any driver: outputs that it carries to the next run, and sharing."""
