"""Ladders: a family of model sizes and token budgets, from one recipe."""
