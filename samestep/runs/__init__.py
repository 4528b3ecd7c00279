"""What a run keeps on disk: its folder, metrics and checkpoints."""
