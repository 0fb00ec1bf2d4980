"""What training, scoring, sampling and export need of a model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import stop_ids

if TYPE_CHECKING:
    from transformers import PreTrainedModel

IGNORE = -100  # the target of a position that is not scored


class Scores(NamedTuple):
    """Sums over the scored positions of a batch."""

    nll: Tensor
    correct: Tensor | None  # how often the top logit is the target; counted only without gradients


@dataclass
class TokenLosses:
    """What a task asks of a network's loss beside its sum, and the answers from the latest training pass."""

    z_weight: float = 0.0
    nll: Tensor | None = None  # of each position, without a gradient
    z_loss: Tensor | None = None  # the weighted sum. Its gradient may be in that of the loss already


class ElementSizes(NamedTuple):
    """The bytes of one element of an activation, on a GPU."""

    products: int  # going into a matrix product, or coming out
    stream: int  # in the residual stream


class SizeRatios(NamedTuple):
    """A model's width and depth, over those of the model for which the optimizer's settings are meant."""

    width: float
    depth: float


class Role(StrEnum):
    """What a parameter is to an optimizer."""

    MATRIX = "matrix"  # inside a block
    STACKED_MATRICES = "stacked matrices"  # inside a block, such as one for each expert
    EMBEDDING = "embedding"  # any matrix outside the blocks, such as the head
    VECTOR = "vector"  # or anything else, such as the kernel of a convolution


class Trainable(nn.Module, ABC):
    """What sharding, planning, saving and export need of any model."""

    vocab_size: int
    max_seq_len: int
    forward_methods: tuple[str, ...] = ()  # those beside `forward` for which FSDP must gather the weights
    isolates_documents = False  # if true, `forward` is given `positions`
    holds_whole_logits = False  # if true, its loss is not taken in chunks, and needs that much more memory
    size_ratios: SizeRatios | None = None  # if set, the optimizer's settings are scaled by them

    def __init_subclass__(cls, **options: Any) -> None:
        """`to_hf` was `to_stock` in the first release. A subclass may define either, and has both."""
        super().__init_subclass__(**options)
        if method := vars(cls).get("to_hf") or vars(cls).get("to_stock"):
            cls.to_hf = cls.to_stock = method  # type: ignore[method-assign]

    @property
    def logits_per_token(self) -> int:
        """The width of the head, if it scores every token."""
        return 0

    @abstractmethod
    def is_block(self, module: nn.Module) -> bool:
        """Whether `module` is a unit of sharding and of activation checkpointing."""

    @abstractmethod
    def flops_per_token(self, context: int) -> int:
        """Training FLOPs: 6N + 12·L·d·context, with N the matmul parameters that a token uses, head included."""

    @abstractmethod
    def activation_bytes_per_token(self) -> int:
        """About what the backward pass keeps for each token, in fp32, without activation checkpointing."""

    def gpu_activation_bytes_per_token(self, sizes: ElementSizes, is_compiled: bool) -> float:
        """The bytes on a GPU. A compiled model recomputes what is cheap, and keeps little but matmul operands."""
        share = sizes.products / 4 * 0.75 if is_compiled else (3 * sizes.products + 2 * sizes.stream) / 20
        return share * self.activation_bytes_per_token()

    @abstractmethod
    def to_hf(self) -> "PreTrainedModel":
        """A model of a Hugging Face class with the same logits, or an `InputError` that says why there is none."""

    def to_stock(self) -> "PreTrainedModel":
        return self.to_hf()

    def auxiliary_losses(self) -> dict[str, Tensor]:
        """Named and weighted terms of the latest forward pass, each a mean over its tokens. Training adds them."""
        return {}

    def parameter_roles(self) -> dict[nn.Parameter, Role]:
        return roles_by_shape(self, self.is_block)

    def embedding_parameters(self) -> list[nn.Parameter]:
        """The token embedding, and the head."""
        return [p for p in self.parameters() if p.ndim and len(p) == self.vocab_size]

    def non_embedding_parameters(self) -> int:
        """How many weights it has without its head and its tables of tokens and positions."""
        roles = self.parameter_roles()
        return sum(weights_in(name, p) for name, p in self.named_parameters() if roles[p] != Role.EMBEDDING)

    def save_architecture(self, folder: Path) -> None:
        """Write what a `Pretrained` description's `restore` reads."""
        return

    def inherit(self, folder: Path) -> None:
        """Take the settings that go with another run's weights, from what its `save_architecture` wrote."""
        return

    def continue_as_first_released(self) -> None:
        """Keep the loss with which the first release began a run."""
        return

    def report(self) -> None:
        """Log what a user should know before this model trains."""
        return

    def export_note(self, tokenizer: Any) -> str | None:
        """What its export will lack, if anything."""
        return None

    def export_obstacle(self) -> str | None:
        """Why `to_hf` would fail, and how to fix that; None if it would not."""
        return None


class Network(Trainable):
    """A causal language model. FSDP gathers weights around `forward`, so the loss is computed inside it."""

    forward_methods: tuple[str, ...] = ("logits",)
    token_losses: TokenLosses | None = None  # for `head_loss`

    @property
    def logits_per_token(self) -> int:
        return self.vocab_size

    @abstractmethod
    def forward(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Scores:
        """Score `targets[b, t]`, the token that follows `input_ids[b, t]`, wherever it is not `IGNORE`.

        `positions` start at 0 in each row, and again at each document, which then must not see the ones before it.
        """

    @abstractmethod
    def logits(self, input_ids: Tensor, cache: Any = None, positions: Tensor | None = None) -> Tensor:
        """Logits at every position. With a cache, `input_ids` continue from what it has seen, and are added to it."""

    def logits_at(self, input_ids: Tensor, places: Tensor, positions: Tensor | None = None) -> Tensor:
        """The logits at some places, counted through all rows. A `logits` that takes `places` computes no others."""
        inputs = {} if positions is None else {"positions": positions}
        if "places" in inspect.signature(type(self).logits).parameters:
            inputs["places"] = places
        logits = self.logits(input_ids, **inputs)
        return logits if "places" in inputs else logits.flatten(0, 1)[places]

    @abstractmethod
    def new_cache(self) -> Any:
        """An empty key-value cache for `logits`."""

    def narrow_windows(self) -> AbstractContextManager[int]:
        """A context for probing its attention. It gives the widest window or chunk, which it may narrow meanwhile."""
        return nullcontext(0)

    def isolation_obstacle(self) -> str | None:
        """Why it cannot keep documents apart, if a short probe would not show that."""
        return None

    def log_probs(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """The log-probability of each target, or 0 where it is `IGNORE`. By default this holds the whole logits."""
        return target_log_probs(self.logits(input_ids, positions=positions), targets)

    def export(self, folder: Path, tokenizer: Any) -> str:
        """Save it for plain transformers. Returns the name of its class there."""
        from transformers import GenerationConfig

        model, eos, bos = self.to_hf(), tokenizer.eos_token_id, bos_id(tokenizer)
        generation = model.generation_config or GenerationConfig()
        if getattr(model.config.get_text_config(), "eos_token_id", None) is None:
            for config in (model.config.get_text_config(), generation):
                # Without a BOS, every document follows an EOS in training.
                config.bos_token_id, config.eos_token_id = eos if bos is None else bos, eos
        stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        if missing := [stop for stop in stop_ids(tokenizer) if stop not in stops]:
            generation.eos_token_id = [*missing, *(stop for stop in stops if stop is not None)]
        if generation.pad_token_id is None:
            generation.pad_token_id = eos
        # transformers loads settings that it refuses to save, such as a temperature without `do_sample`.
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder)
        generation.to_json_file(folder / "generation_config.json")
        return type(model).__name__


@contextmanager
def evaluating(network: Network) -> Iterator[None]:
    """No dropout and no gradients."""
    was_training = network.training
    try:
        if was_training:
            network.eval()
        with torch.no_grad():
            yield
    finally:
        if was_training:
            network.train()


def target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def roles_by_shape(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> dict[nn.Parameter, Role]:
    roles = {parameter: Role.VECTOR if parameter.ndim < 2 else Role.EMBEDDING for parameter in model.parameters()}
    for module in (module for block in filter(is_block, model.modules()) for module in block.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            is_stack = parameter.ndim == 3 and min(parameter.shape) > 1 and not isinstance(module, nn.Conv1d)
            is_matrix = parameter.ndim == 2 and not name.endswith("bias")  # stacked experts have a row of biases each
            roles[parameter] = Role.STACKED_MATRICES if is_stack else Role.MATRIX if is_matrix else Role.VECTOR
    return roles


def blocks_of(network: Trainable) -> list[nn.Module]:
    return list(filter(network.is_block, network.modules()))


def weights_in(name: str, parameter: Tensor) -> int:
    """How many weights it holds. A quantised layer has two in each byte of its codes, and none in its scales."""
    return parameter.numel() * (1 if parameter.is_floating_point() else 2 * name.endswith(".codes"))


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Build modules without weights in this context. Their buffers are real, as a checkpoint need not hold those."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(on_meta)
