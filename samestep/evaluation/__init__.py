"""Validation loss, HellaSwag and samples."""
