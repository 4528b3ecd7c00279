"""The loop, and the work around it."""
