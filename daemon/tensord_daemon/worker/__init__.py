"""A worker: the process that owns a piece of hardware, schedules its runs and calls the drivers."""
