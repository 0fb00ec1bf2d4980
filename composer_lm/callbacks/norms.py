"""Norms and histograms of weights, gradients and activations. Composer's monitors are wrong under FSDP2."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer import Callback, Logger, State
from pydantic import PositiveInt
from torch import Tensor, nn

from composer_lm.distributed.wrappers import gathered, plain_name, unwrapped
from composer_lm.models.network import blocks_of
from composer_lm.recipe.durations import Period


class OptimizerMonitor(Callback):
    """Log the L2 norm of each parameter and of its gradient, after clipping, and their global norms.

    Args:
        batch_log_interval: the steps between two reports.
    """

    def __init__(self, batch_log_interval: PositiveInt = 10) -> None:
        self.interval = batch_log_interval

    @torch.no_grad()
    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch.value % self.interval:
            return
        tensors = _weights_and_gradients(state).items()
        norms = {f"l2_norm/{name}": float(gathered(torch.linalg.vector_norm(t.float()))) for name, t in tensors}
        for kind in ("l2_norm/param/", "l2_norm/grad/"):
            norms[f"{kind}global"] = math.hypot(*(norm for name, norm in norms.items() if name.startswith(kind)))
        logger.log_metrics(norms)


class Histograms(Callback):
    """Log the table `histograms`: the values of each parameter and of its gradient, after clipping.

    Args:
        interval: the time between two tables.
        bins: the number of equal bins between a tensor's least and greatest value.
    """

    def __init__(self, interval: Period = 500, bins: PositiveInt = 32) -> None:
        self.interval = max(interval, 1)
        self.bins = bins

    @torch.no_grad()
    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch.value % self.interval:
            return
        rows = []
        for name, tensor in _weights_and_gradients(state).items():
            whole = gathered(tensor).float().cpu()
            counts, edges = whole[whole.isfinite()].histogram(self.bins)
            rows.append([name, edges.tolist(), counts.long().tolist()])
        logger.log_table(["name", "edges", "counts"], rows, "histograms")


class ActivationMonitor(Callback):
    """Log the root mean square and the largest magnitude of each block's output, on rank 0's last microbatch.

    Args:
        interval: the time between two reports.
    """

    def __init__(self, interval: Period = 25) -> None:
        self.interval = max(interval, 1)
        self.watching = ExitStack()

    def batch_start(self, state: State, logger: Logger) -> None:
        def report(number: int, block: nn.Module, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            hidden = (output if isinstance(output, Tensor) else output[0]).detach().float()
            sizes = {"rms": hidden.square().mean().sqrt(), "max": hidden.abs().max()}
            logger.log_metrics({f"activations/{name}/block.{number}": size for name, size in sizes.items()})

        if (state.timestamp.batch.value + 1) % self.interval == 0:
            self.watching.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph skips new hooks
            for number, block in enumerate(blocks_of(unwrapped(state.model).network)):
                self.watching.enter_context(block.register_forward_hook(partial(report, number)))

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self.watching.close()

    close = after_train_batch


def _weights_and_gradients(state: State) -> dict[str, Tensor]:
    parameters = {plain_name(name): parameter for name, parameter in state.model.named_parameters()}
    gradients = {f"grad/{name}": p.grad for name, p in parameters.items() if p.grad is not None}
    return {f"param/{name}": parameter for name, parameter in parameters.items()} | gradients
