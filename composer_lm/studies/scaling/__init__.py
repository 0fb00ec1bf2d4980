"""Scaling laws: how the loss falls with parameters and tokens."""
