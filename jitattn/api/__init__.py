"""The entry points, and the way from a call to the backend that runs it."""
