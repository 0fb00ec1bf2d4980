"""MPT: `gpt` with ALiBi, clipped attention inputs and LLM Foundry's initial weights."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_lm.models.gpt.network import GPT, MLP, Attention, Block, KVCache, Rotary
from composer_lm.models.mpt import export
from composer_lm.models.ops.attention import Documents

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from composer_lm.models.mpt.config import MPTConfig


class MPT(GPT):
    def __init__(self, options: MPTConfig) -> None:
        self.options = options
        super().__init__(options.as_gpt())
        self.dropout.p = options.emb_pdrop

    def new_block(self) -> Block:
        mlp = GeGLU if self.options.mlp == "geglu" else MLP
        return Block(self.config, MPTAttention(self.options), mlp(self.config))

    def _draw_weight(self, name: str, module: nn.Linear | nn.Embedding) -> None:
        options, (fan_out, fan_in) = self.options, module.weight.shape
        # Foundry draws each head, and each half of a gated MLP, as a matrix of its own.
        fan_out = {"qkv": self.config.head_dim, "up": self.config.mlp_width}.get(name.split(".")[-1], fan_out)
        std = options.deviation(fan_in, fan_out) / (options.residual_divisor if name.endswith(".out") else 1)
        if isinstance(module, nn.Embedding) and options.emb_init_std:
            nn.init.normal_(module.weight, std=options.emb_init_std)
        elif options.init.endswith("uniform_"):
            nn.init.uniform_(module.weight, -math.sqrt(3) * std, math.sqrt(3) * std)
        else:
            nn.init.normal_(module.weight, std=std)

    def relative_positions(self, positions: Tensor, start: int) -> Rotary | Alibi | None:
        if self.options.positions != "alibi":
            return super().relative_positions(positions, start)
        device = positions.device
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_cast else self.embedding.weight.dtype
        end = start + positions.size(-1) if Documents.cache is None else Documents.cache.reach
        return Alibi(self.options, end - positions.size(-1), end, device, dtype)

    def to_hf(self) -> PreTrainedModel:
        return export.to_hf(self.options, self.state_dict())

    def export_obstacle(self) -> str | None:
        return export.export_obstacle(self.options)


class Alibi:
    """Each head's penalty on distance, which is also the causal mask, as (1, head, query, key). The blocks share it."""

    def __init__(self, options: MPTConfig, start: int, end: int, device: torch.device, dtype: torch.dtype) -> None:
        count = 1 << (options.n_heads - 1).bit_length()
        slopes = 2 ** (-(options.alibi_bias_max or 8) / count * torch.arange(1, count + 1, device=device))
        if count > options.n_heads:
            slopes = torch.cat([slopes[1::2], slopes[::2]])[: options.n_heads]
        keys = torch.arange(end, device=device)
        distance = keys[start:, None] - keys
        self.bias = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -math.inf)[None].to(dtype)


class MPTAttention(Attention):
    def __init__(self, options: MPTConfig) -> None:
        super().__init__(options.as_gpt())
        self.dropout_rate, self.scale, self.clip = options.attn_pdrop, options.softmax_scale, options.clip_qkv

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(x).clamp(-self.clip, self.clip) if self.clip else self.qkv(x)

    def forward(
        self,
        x: Tensor,
        rotary: Rotary | Alibi | None,
        cache: KVCache | None,
        documents: Documents | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        if isinstance(rotary, Alibi):
            return super().forward(x, None, cache, documents, rotary.bias)
        return super().forward(x, rotary, cache, documents, bias)


class GeGLU(MLP):
    def forward(self, x: Tensor) -> Tensor:
        gate, x = self.up(x).chunk(2, dim=-1)
        return self.out(F.gelu(gate) * x)
