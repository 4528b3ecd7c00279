"""The run folder and its checkpoints, and the stock model that is exported from them."""
