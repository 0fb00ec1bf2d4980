"""Generating text: one sequence as it comes, or many in batches."""

from composer_lm.models.generation.prompts import encode_prompt
from composer_lm.models.generation.single import sample

__all__ = ["encode_prompt", "sample"]
