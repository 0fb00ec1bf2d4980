"""A step in which no token is scored has no loss, though Composer logs one of zero."""

from collections.abc import Callable

from composer import Callback, Logger, State

from composer_lm.distributed.collectives import Ranks
from composer_lm.models.network import IGNORE


class UnscoredSteps(Callback):
    """Leaves `train/loss` out of such a step's row of metrics, by calling `forget` with that name."""

    def __init__(self, ranks: Ranks, forget: Callable[[str], None]) -> None:
        self.ranks, self.forget = ranks, forget

    def batch_end(self, state: State, logger: Logger) -> None:
        losses = state.total_loss_dict
        is_zero = losses.get("loss/train/main", losses["loss/train/total"]) == 0  # on every rank alike, so all vote
        if is_zero and not self.ranks.any(bool((state.batch["targets"] != IGNORE).any()))[0]:
            self.forget("train/loss")
