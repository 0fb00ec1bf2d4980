"""What the name of a built-in metric says about it."""

from typing import Literal

Mode = Literal["min", "max"]  # the way in which a metric is better

_LOSSES = ("loss", "perplexity", "bits_per_byte", "nll_per_document")
_GAINS = ("accuracy", "acc", "acc_norm", "exact_match", "centred_mean", "tokens_per_sec", "mfu")
_REWARDS = ("preference_accuracy", "reward", "reward_margin", "reward_chosen")
LANGUAGE_DIRECTIONS: dict[str, Mode] = {**dict.fromkeys(_LOSSES, "min"), "accuracy": "max"}


def higher_is_better(metric: str) -> bool | None:
    """The direction of a built-in metric, by its name alone. None for any other."""
    name = metric.rpartition("/")[2].partition(".")[0]
    if name in (*_LOSSES, "reward_rejected"):
        return False
    return name in (*_GAINS, *_REWARDS) or name.startswith(("precision_", "recall_", "f1_")) or None
