"""The base class of tasks: a network with its loss and metrics, as Composer trains it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from composer import ComposerModel
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchmetrics import Metric

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.world import World
from composer_lm.models.ops.head_loss import compile_softmax_with
from composer_lm.recipe.metric_names import Mode
from data_tools.output.manifest import Manifest

Tables = dict[str, tuple[list[str], list[list[Any]]]]  # columns and rows, by name


class Run(ABC):
    """What a task may ask of the run that trains it."""

    seed: int
    last_step: int
    device: str  # as torch names it
    optimizer: torch.optim.Optimizer
    data: list[Mixture]  # for training, and then for each evaluation

    @property
    @abstractmethod
    def step(self) -> int:
        """The steps that are done."""

    @abstractmethod
    def microbatches(self, batch: Batch) -> Iterator[Batch]:
        """The parts of a batch, in order and on the device."""

    @abstractmethod
    def read(self, data: Mixture, purpose: str) -> Iterator[Batch]:
        """This rank's share of all the rows of one of `data`, in as many microbatches as each other rank's."""

    @abstractmethod
    def log_table(self, columns: list[str], rows: list[list[Any]], name: str) -> None:
        """Log a table with the present step."""


class Task(ComposerModel):
    """`forward` gives a batch's mean loss, since only that is compiled. `eval_forward` gives the sums for the metrics.

    `directions` names the metrics that `get_metrics` returns, each with the way in which it is better.
    """

    directions: ClassVar[Mapping[str, Mode]] = {}
    # In a mixture, `forward` is asked to leave each row's summed loss here, without a gradient.
    keeps_row_losses = False
    row_losses: Tensor | None = None
    saved_state: dict[str, Any] | None = None  # plain data and tensors that checkpoints hold, if `__init__` sets it
    ranks = Ranks(World(), timeout=0)  # for collectives of its own. A run sets it after `__init__`

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network = network
        self.tokenizer = tokenizer
        self.tallies: dict[str, Tensor] = {}
        for hook in ("fsdp_wrap_fn", "activation_checkpointing_fn"):  # Composer looks for these on our children
            setattr(network, hook, network.is_block)

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        """How rows become this task's batches. `isolate` and `labels` are the model's settings."""
        return Sequences(shards, min(seq_len, shards.mixture.first.manifest.seq_len), isolate)

    @classmethod
    def check_network(cls, network: Any, name: str, isolates: bool) -> None:
        """Refuse a network with weights from elsewhere that this task would train wrongly."""

    @classmethod
    def batch_shape(cls, options: dict[str, Any], manifest: Manifest, rows: int, seq_len: int) -> tuple[int, int]:
        """For planning memory: about how many rows it trains on if given `rows`, and their most tokens.

        `options` are the task's own.
        """
        return rows, seq_len

    def begin_run(self, run: Run) -> None:
        """Called on all ranks before the first step or evaluation of each start, after any checkpoint is loaded."""

    def prepare_batch(self, batch: Batch, run: Run) -> Batch:
        """This rank's share of a training batch, still on the CPU, as it is to be split into microbatches.

        All ranks must give equally many rows. A column `weights` says what each counts in the mean loss, in place of
        the number of its targets.
        """
        return batch

    def tally(self, name: str, total: Tensor, count: Tensor) -> None:
        """Call it in `forward`. `train/NAME` is then the sum of the totals over that of the counts, for the step."""
        self.tallies[name] = self.tallies.get(name, 0) + torch.stack([total.detach().float(), count.float()])

    def scoring_obstacle(self, source: Source) -> str | None:
        """Why its metrics cannot be computed on these shards, though they are of the right kind."""
        return None

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
        """Composer trains on the `total`, and logs each term."""
        if not (terms := self.auxiliary_losses(batch)):
            return outputs
        auxiliary: Any = sum(terms.values())
        named = {f"aux_loss/{name}": term for name, term in terms.items()}
        return {"total": outputs + auxiliary, "main": outputs, "aux_loss": auxiliary, **named}

    def auxiliary_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Named and weighted terms of the latest forward pass, each a mean over its tokens."""
        return self.network.auxiliary_losses()

    def compile_loss(self, **options: Any) -> None:
        """Compile the part of the loss that runs outside the model's graph."""
        compile_softmax_with(**options)

    def update_metric(self, batch: dict[str, Tensor], outputs: dict[str, Tensor], metric: Metric) -> None:
        metric.update(outputs)

    def tables(self, metrics: dict[str, Metric]) -> Tables:
        """Tables to log after an evaluation. All ranks call this at the same point."""
        return {}

    def reshard(self) -> None:
        """Free the weights that FSDP has gathered. Call it after any forward pass that has no backward pass."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
