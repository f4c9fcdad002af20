"""The processes that the supervisor starts: workers, and throwaways that try devices and models."""
