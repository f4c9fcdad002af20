"""The supervisor's side of the cameras: which process runs each, and who may reach it."""
