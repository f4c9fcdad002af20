"""The inside of an executor: its memory, its path to the worker, and the steps of a run."""
