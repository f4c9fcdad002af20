"""The processes that the supervisor starts: workers, and throwaways that examine devices and models."""
