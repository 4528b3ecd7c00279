"""Build or load a model, choose what trains, and compute its loss."""
