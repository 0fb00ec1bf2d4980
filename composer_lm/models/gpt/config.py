"""The `model:` keys of `gpt`. Recipes are checked against them before torch is imported."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from composer_lm.recipe import limits

if TYPE_CHECKING:
    from composer_lm.models.network import Network


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """A decoder-only transformer, with switches that span GPT-2's block and today's, which is the default.

    Args:
        vocab_size: The number of token ids.
        max_seq_len: The longest context, in tokens.
        d_model: The width of the residual stream; a multiple of `n_heads`.
        n_heads: The number of query heads.
        n_layers: The number of blocks.
        n_kv_heads: The number of key and value heads; a divisor of `n_heads`, which is the default.
            Fewer gives grouped-query attention.
        expansion_ratio: The MLP's width over `d_model`. By default 4, or for `swiglu` 8/3 with the width rounded up
            to a multiple of 64, which has about as many parameters.
        positions: `learned` adds a table of position embeddings; `rotary` turns queries and keys.
        rope_theta: The base of the rotary frequencies; 10,000 by default. Only with rotary positions.
        norm: The norm before attention, before the MLP and before the head.
        qk_norm: Apply RMSNorm to each head's queries and keys, which keeps high learning rates stable.
        mlp: `gelu`, `swiglu` (gated) or `relu2` (squared ReLU).
        bias: Give biases to the blocks' linear layers and to LayerNorm. The head never has one.
        tie_embeddings: Use the token embedding as the head.
        dropout: The rate for the embeddings, the attention weights and each residual branch.
        init_std: The standard deviation of the initial weights.
        zero_init_projections: Start the projections into the residual stream at zero.
            Otherwise their deviation is `init_std` / sqrt(2 `n_layers`), as in GPT-2.
        isolate_documents: Keep attention inside each of a row's documents, and count positions from its start.
        sliding_window: In three blocks of four, a token sees only this many tokens, itself included. Every fourth
            block, and the last, see the whole context.
        base_width: The `d_model` for which the optimizer's settings and `init_std` are meant. With it they are scaled
            to this model's width, so that one learning rate serves every size.
        base_layers: Likewise, the `n_layers` for which they are meant.
    """

    vocab_size: PositiveInt
    max_seq_len: PositiveInt
    d_model: PositiveInt = 256
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 4
    n_kv_heads: PositiveInt | None = None
    expansion_ratio: PositiveFloat | None = None
    positions: Literal["learned", "rotary"] = "rotary"
    rope_theta: PositiveFloat | None = None
    norm: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    qk_norm: bool = True
    mlp: Literal["gelu", "swiglu", "relu2"] = "swiglu"
    bias: bool = False
    tie_embeddings: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    init_std: PositiveFloat = 0.02
    zero_init_projections: bool = False
    isolate_documents: bool = False
    sliding_window: PositiveInt | None = None
    base_width: PositiveInt | None = None
    base_layers: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.d_model % self.n_heads:
            raise ValueError(
                f"d_model ({self.d_model}) does not divide into n_heads ({self.n_heads}) equal heads. "
                "Make d_model a multiple of n_heads."
            )
        if self.n_heads % self.kv_heads:
            raise ValueError(
                f"n_heads ({self.n_heads}) does not divide into n_kv_heads ({self.n_kv_heads}) equal groups. "
                "Make n_kv_heads a divisor of n_heads."
            )
        if self.positions == "rotary" and self.head_dim % 2:
            raise ValueError(
                f"Rotary positions turn pairs of features, but a head has d_model / n_heads = {self.head_dim}. "
                f"Make d_model a multiple of {2 * self.n_heads}, or set positions: learned."
            )
        if self.positions != "rotary" and self.rope_theta is not None:
            raise ValueError("rope_theta has no effect on learned positions. Remove it, or set positions: rotary.")
        if self.sliding_window and self.n_layers == 1:
            raise ValueError("sliding_window has no effect on the last block, and there is no other. Remove it.")
        if self.mlp_width < 1:
            raise ValueError(f"expansion_ratio ({self.expansion_ratio}) leaves the MLP with no features. Raise it.")
        block = sum(self.qkv_widths) + self.d_model + (3 if self.mlp == "swiglu" else 2) * self.mlp_width
        table = self.vocab_size + (self.max_seq_len if self.positions == "learned" else 0)
        if (count := self.d_model * (self.n_layers * block + table)) > limits.PARAMETERS:
            raise ValueError(
                f"about {count:.1e} parameters are over the limit of {limits.PARAMETERS:.0e}. "
                "Lower d_model or n_layers."
            )

    @property
    def width_ratio(self) -> float:
        return self.d_model / (self.base_width or self.d_model)

    @property
    def depth_ratio(self) -> float:
        return self.n_layers / (self.base_layers or self.n_layers)

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def qkv_widths(self) -> list[int]:
        return [self.d_model, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim]

    @property
    def mlp_width(self) -> int:
        if self.expansion_ratio is not None:
            return round(self.expansion_ratio * self.d_model)
        return 64 * math.ceil(8 * self.d_model / (3 * 64)) if self.mlp == "swiglu" else 4 * self.d_model

    @property
    def windows(self) -> dict[int, int]:
        """The sliding window of each block that has one, by the block's number."""
        return {
            layer: self.sliding_window for layer in range(self.n_layers - 1) if self.sliding_window and layer % 4 < 3
        }

    @property
    def rotary_base(self) -> float:
        return self.rope_theta or 10_000.0

    def build(self) -> "Network":
        """A newly initialised model, on torch's default device."""
        from composer_lm.models.gpt.network import GPT

        return GPT(self)
