"""Sampling and chat."""
