"""Stopping a run whose numbers are no longer finite, before it can displace a good checkpoint."""

import math

from composer import Callback, Logger, State
from composer.core import Precision
from torch.nn.utils import get_total_norm

from composer_lm.algorithms.clipping import gradient_norm
from composer_lm.algorithms.skip_step import skipped_in_a_row
from composer_lm.distributed.wrappers import gathered
from data_tools.common.errors import Failure

_GRACE = 20  # steps in a row that leave the weights alone: under `skip_step`, or in fp16, where overflows are ordinary
_FIX = (
    "Lower optimizer.lr, clip the gradients or add callbacks.rewind={}, and run it again; "
    "resume_from=STEP goes back beyond the newest."
)


class Diverged(Failure):
    """Raised on every rank at the same point."""

    def __init__(self, what: str, step: int, fix: str = _FIX) -> None:
        super().__init__(f"{what} at step {step}, so the run has diverged. Its earlier checkpoints are intact. {fix}")
        self.what, self.step = what, step


class WeightsNotFinite(Diverged):
    """Found while a checkpoint is saved in the background, so the ranks hear of it at different times."""


class FiniteLoss(Callback):
    """Raises `Diverged` when the training loss or an evaluation's loss is NaN or infinite."""

    def __init__(self) -> None:
        self.misses = 0

    def batch_end(self, state: State, logger: Logger) -> None:
        step, loss = state.timestamp.batch.value, state.total_loss_dict["loss/train/total"]
        self.misses = 0 if math.isfinite(loss) else self.misses + 1
        if skipped := skipped_in_a_row(state):
            norm = float(gradient_norm(state).on_host)
            if self.misses and not gathered(get_total_norm(state.model.parameters())).isfinite():
                raise Diverged("Some weights are not finite", step)  # which no skip can cure
            if skipped > _GRACE and not math.isfinite(loss + norm):
                raise Diverged(f"After {_GRACE} skipped steps, the loss is {loss} and the gradient norm {norm}", step)
        elif self.misses > (_GRACE if state.precision == Precision.AMP_FP16 else 0):
            raise Diverged(f"The loss is {loss}", step)

    def eval_end(self, state: State, logger: Logger) -> None:
        metrics = state.eval_metrics[state.dataloader_label]
        loss = float(metrics["loss"].compute()) if "loss" in metrics else 0.0
        if not math.isfinite(loss) and state.precision != Precision.AMP_FP16:
            raise Diverged(f"{state.dataloader_label}/loss is {loss}", state.timestamp.batch.value)
