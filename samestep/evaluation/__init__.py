"""Scores: validation loss and HellaSwag."""
