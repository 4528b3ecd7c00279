"""The `Trainer`, and the work around its step."""
