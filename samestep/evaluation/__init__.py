"""Scores: validation loss, HellaSwag and the tasks of lm-evaluation-harness."""
