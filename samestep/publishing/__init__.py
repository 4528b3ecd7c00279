"""Plots, the model card and the Hub."""
