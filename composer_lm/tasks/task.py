"""The base class of tasks: a network with its loss and metrics, as Composer trains it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from composer import ComposerModel
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchmetrics import Metric

from composer_lm.data.collation import Sequences
from composer_lm.data.shards import Shards
from composer_lm.models.ops.head_loss import compile_softmax_with
from composer_lm.recipe.metric_names import Mode

Tables = dict[str, tuple[list[str], list[list[Any]]]]  # columns and rows, by name


class Task(ComposerModel):
    """`forward` gives a batch's mean loss, since only that is compiled. `eval_forward` gives the sums for the metrics.

    `directions` names the metrics that `get_metrics` returns, each with the way in which it is better.
    """

    directions: ClassVar[Mapping[str, Mode]] = {}
    # In a mixture, `forward` is asked to leave each row's summed loss here, without a gradient.
    keeps_row_losses = False
    row_losses: Tensor | None = None

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network = network
        self.tokenizer = tokenizer
        for hook in ("fsdp_wrap_fn", "activation_checkpointing_fn"):  # Composer looks for these on our children
            setattr(network, hook, network.is_block)

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        """How rows become this task's batches. `isolate` and `labels` are the model's settings."""
        return Sequences(shards, min(seq_len, shards.mixture.first.manifest.seq_len), isolate)

    @classmethod
    def check_network(cls, network: Any, name: str, isolates: bool) -> None:
        """Refuse a network with weights from elsewhere that this task would train wrongly."""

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
