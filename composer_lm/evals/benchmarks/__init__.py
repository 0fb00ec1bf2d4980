"""Scoring a model on benchmarks, in a run or outside one."""
