"""What can be known of a run before it starts: `plan` and `verify`."""
