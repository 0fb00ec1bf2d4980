"""Rewards: what a completion is worth, given its prompt and the reference answer. None runs what a model writes."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from composer_lm import registry
from composer_lm.recipe.components import describe_crash
from data_tools.common.errors import InputError, did_you_mean

# A minus between two terms, as in 3-4, is no sign. The digits are limited, as `int` refuses a very long number.
_NUMBER = re.compile(
    r"(?:(?<![\w)])([-−])[$€£]?)?(?<!\d)(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|/0*[1-9]\d*)?|(?<![\w.])\.\d+)"
)
_LONGEST_NUMBER = 1000
_SHOWN_CHARACTERS = 500


def exact_match(prompt: str, completion: str, answer: str) -> float:
    """1 if the completion is the answer, apart from white space at either end."""
    return float(completion.strip() == answer.strip())


def number_match(prompt: str, completion: str, answer: str) -> float:
    """1 if the last number in the completion equals the last in the answer, as 1,000.0 does 1000, and 1/2 does 0.5."""
    if (wanted := _last_number(answer)) is None:
        raise InputError(f"the reference answer {_shown(answer)} holds no number. Remove it, or choose another reward.")
    return float(_last_number(completion) == wanted)


def _last_number(text: str) -> Fraction | None:
    sign, digits = (_NUMBER.findall(text) or [("", "")])[-1]
    if not 0 < len(digits) <= _LONGEST_NUMBER:
        return None
    return Fraction(digits.replace(",", "")) * (-1 if sign else 1)


def _known(rewards: Any) -> Any:
    for name in rewards:
        if name not in registry.rewards:
            guess = did_you_mean(name, registry.rewards)
            raise ValueError(f"unknown reward '{name}'. {guess} Register your own in a file under `code_paths`.")
    if len(set(rewards)) < len(rewards):
        raise ValueError("a reward is named twice. To weight it, write a mapping such as {exact_match: 2}.")
    return rewards


Rewards = Annotated[tuple[str, ...] | dict[str, float], Field(min_length=1), AfterValidator(_known)]


def reward_of(name: str, prompt: str, completion: str, answer: str) -> float:
    """A reward that raises, or gives no finite number, is reported with what it was given."""
    reward = registry.rewards.load(name)
    try:
        value = reward(prompt, completion, answer)
    except Exception as error:
        is_built_in = isinstance(registry.rewards[name], str)
        cause = f"failed: {error if is_built_in else describe_crash(error, reward.__module__)}"
    else:
        if hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0 and math.isfinite(value):
            return float(value)
        cause = f"gave {repr(value)[:80]}. Make it give a finite number."
    raise InputError(
        f"The reward '{name}' {cause}\n  prompt: {_shown(prompt)}\n  completion: {_shown(completion)}\n"
        f"  answer: {_shown(answer)}"
    )


def _shown(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")
