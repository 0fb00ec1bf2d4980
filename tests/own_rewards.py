"""Rewards for `code_paths`."""

from composer_lm import registry


@registry.rewards.register("letters")
def letters(prompt, completion, answer):
    """Even a random model earns some of this one."""
    return sum(character.isascii() and character.isalpha() for character in completion) / 6


@registry.rewards.register("raises")
def raises(prompt, completion, answer):
    return 1 / 0


@registry.rewards.register("infinite")
def infinite(prompt, completion, answer):
    return float("inf")


@registry.rewards.register("nothing")
def nothing(prompt, completion, answer):
    return None
