"""Benchmarks as text: their files, their prompts, and how those are packed. No torch here."""
