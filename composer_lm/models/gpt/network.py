"""A decoder-only transformer. `GPTConfig` describes its switches."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_lm.models.gpt import export
from composer_lm.models.gpt.export import NORM_EPS
from composer_lm.models.network import ElementSizes, Network, Scores, SizeRatios, target_log_probs
from composer_lm.models.ops.attention import Documents, fused_attention, sliding_attention
from composer_lm.models.ops.head_loss import head_log_probs, head_loss
from composer_lm.models.ops.matmul import Linear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from composer_lm.models.gpt.config import GPTConfig


class GPT(Network):
    forward_methods = ("logits", "log_probs")

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.vocab_size, self.max_seq_len = config.vocab_size, config.max_seq_len
        self.isolates_documents = config.isolate_documents
        if config.base_width or config.base_layers:
            self.size_ratios = SizeRatios(config.width_ratio, config.depth_ratio)
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.positions = nn.Embedding(config.max_seq_len, config.d_model) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(self.new_block() for _ in range(config.n_layers))
        self.windows = config.windows
        for layer, window in self.windows.items():
            self.blocks[layer].attention.window = window  # type: ignore[union-attr, assignment]
        self.norm = make_norm(config)
        # A tied head is no module, so no parameter has two owners for FSDP or a checkpoint to tell apart.
        self.head = None if config.tie_embeddings else nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.reset_parameters()

    def new_block(self) -> Block:
        return Block(self.config, Attention(self.config), MLP(self.config))

    def reset_parameters(self) -> None:
        """Initialise every weight; also what fills a model built on the meta device, after `to_empty`."""
        for name, module in self.named_modules():
            if isinstance(module, nn.LayerNorm | nn.RMSNorm):
                module.reset_parameters()
            elif isinstance(module, nn.Linear | nn.Embedding):
                self._draw_weight(name, module)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def _draw_weight(self, name: str, module: nn.Linear | nn.Embedding) -> None:
        config = self.config
        std = config.init_std / math.sqrt(config.width_ratio if name.startswith("blocks.") else 1)
        layers = config.base_layers or config.n_layers
        projection_std = 0.0 if config.zero_init_projections else std / math.sqrt(2 * layers)
        nn.init.normal_(module.weight, std=projection_std if name.endswith(".out") else std)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def forward(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Scores:
        hidden = self.hidden_states(input_ids, positions=positions)
        return head_loss(hidden, self.head_weight, targets, by_token=self.token_losses)

    def logits(
        self,
        input_ids: Tensor,
        cache: list[KVCache] | None = None,
        positions: Tensor | None = None,
        places: Tensor | None = None,
    ) -> Tensor:
        hidden = self.hidden_states(input_ids, cache, positions)
        return F.linear(hidden if places is None else hidden.flatten(0, 1)[places], self.head_weight)

    def log_probs(self, input_ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        if (logits := type(self).logits) is not GPT.logits:  # a subclass's own, without FSDP's second wrapper
            return target_log_probs(logits(self, input_ids, positions=positions), targets)
        return head_log_probs(self.hidden_states(input_ids, positions=positions), self.head_weight, targets)

    def embedding_parameters(self) -> list[nn.Parameter]:
        return [module.weight for module in (self.embedding, self.head) if module is not None]  # type: ignore[misc]

    def hidden_states(
        self, input_ids: Tensor, cache: list[KVCache] | None = None, positions: Tensor | None = None
    ) -> Tensor:
        start = cache[0].length if cache else 0
        end = start + input_ids.size(1)
        if end > self.max_seq_len and not Documents.may_branch:
            raise ValueError(f"{end} tokens do not fit in the model's max_seq_len of {self.max_seq_len}.")
        whole = None if positions is None else Documents(positions)
        near = Documents(positions, self.config.sliding_window) if positions is not None and self.windows else None
        if positions is None:
            positions = torch.arange(start, end, device=input_ids.device)
        relative = self.relative_positions(positions, start)
        x = self.embedding(input_ids)
        if self.positions is not None:
            x = x + self.positions(positions)
        x = self.dropout(x)
        for layer, block in enumerate(self.blocks):
            x = block(x, relative, cache[layer] if cache else None, near if layer in self.windows else whole)
        return self.norm(x) if self.config.width_ratio == 1 else self.norm(x) / self.config.width_ratio

    def relative_positions(self, positions: Tensor, start: int) -> Any:
        """What each block's attention gets of the positions. They follow `start` cached tokens."""
        return Rotary(positions, self.config) if self.positions is None else None

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in self.blocks]

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(module, Block)

    def flops_per_token(self, context: int) -> int:
        in_blocks = sum(m.in_features * m.out_features for m in self.blocks.modules() if isinstance(m, nn.Linear))
        width = self.config.d_model
        seen = sum(min(context, self.windows.get(layer, context)) for layer in range(self.config.n_layers))
        return 6 * (in_blocks + self.vocab_size * width) + 12 * width * seen

    def activation_bytes_per_token(self) -> int:
        config = self.config
        queries, keys, values = config.qkv_widths
        attention = queries + keys + values + config.d_model
        if config.qk_norm:
            attention += 2 * (queries + keys)
        elif config.positions == "rotary":
            attention += queries + keys
        mlp = config.mlp_width * (4 if config.mlp == "swiglu" else 2)
        norm = config.d_model * (3 if config.norm == "rmsnorm" else 2)
        return 4 * (config.n_layers * (attention + mlp + 2 * norm) + norm + self._window_copies)

    def gpu_activation_bytes_per_token(self, sizes: ElementSizes, is_compiled: bool) -> float:
        config, (queries, keys, values) = self.config, self.config.qkv_widths
        d_model, is_gated = config.d_model, config.mlp == "swiglu"
        attended = queries + keys + values + d_model
        operands = 2 * d_model + attended + config.mlp_width * (3 if is_gated else 2)
        if is_compiled:
            turned = queries + keys if config.qk_norm or config.positions == "rotary" else 0
            block = sizes.products * (operands + turned + d_model) + sizes.stream * d_model
        else:  # RMSNorm keeps its input and its quotient in fp32
            norms = 2 * d_model * (8 if config.norm == "rmsnorm" else 4) + 8 * (queries + keys) * config.qk_norm
            rotated = queries + keys if config.positions == "rotary" and not config.qk_norm else 0
            block = sizes.products * (operands + config.mlp_width * is_gated + rotated) + norms
        subclass_factor = self.activation_bytes_per_token() / GPT.activation_bytes_per_token(self)
        return config.n_layers * block * subclass_factor + sizes.products * self._window_copies

    @property
    def _window_copies(self) -> int:
        """The further elements that a token keeps, as a sliding window copies its keys and values twice."""
        return 4 * self.config.d_model * len(self.windows)

    def to_hf(self) -> PreTrainedModel:
        return export.to_hf(self.config, self.state_dict())

    def export_obstacle(self) -> str | None:
        return export.export_obstacle(self.config)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, attention: Attention, mlp: MLP) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = attention
        self.mlp_norm = make_norm(config)
        self.mlp = mlp
        self.branch_scale = 1 / config.depth_ratio
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, relative: Any, cache: KVCache | None, documents: Documents | None) -> Tensor:
        attended = self.attention(self.attention_norm(x), relative, cache, documents)
        x = x.add(self.dropout(attended), alpha=self.branch_scale)
        return x.add(self.dropout(self.mlp(self.mlp_norm(x))), alpha=self.branch_scale)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = [config.n_heads, config.kv_heads, config.kv_heads]
        self.dropout_rate = config.dropout
        self.scale: float | None = None
        self.window: int | None = None
        self.qkv = Linear(config.d_model, sum(config.qkv_widths), bias=config.bias)
        self.q_norm = RMSNorm(config.head_dim, NORM_EPS) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, NORM_EPS) if config.qk_norm else nn.Identity()
        self.out = Linear(config.d_model, config.d_model, bias=config.bias)

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(x)

    def forward(
        self,
        x: Tensor,
        rotary: Rotary | None,
        cache: KVCache | None,
        documents: Documents | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """A `bias` is added to the scores, and takes the place of the causal mask."""
        q, k, v = self.project(x).unflatten(2, (sum(self.heads), -1)).split(self.heads, dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = rotary.turn(q), rotary.turn(k)
        q, k, v = (part.type_as(v).transpose(1, 2) for part in (q, k, v))
        dropout = self.dropout_rate if self.training else 0.0
        mask = None if bias is None else bias.type_as(q)
        if documents is not None:
            return self.out(documents.attend(q, k, v, dropout, self.scale, mask).transpose(1, 2).flatten(2))

        seen = 0 if cache is None else cache.length
        if cache is not None:
            k, v = cache.extend(k, v)
        if seen and mask is None:  # is_causal would line the first query up with the first key
            mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=x.device).tril(seen)
            mask = mask.triu(seen + 1 - self.window) if self.window else mask
        elif self.window and q.size(2) > self.window:
            return self.out(sliding_attention(q, k, v, self.window, dropout, self.scale).transpose(1, 2).flatten(2))
        return self.out(fused_attention(q, k, v, mask, dropout, self.scale).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind = config.mlp
        self.up = Linear(config.d_model, config.mlp_width * (2 if config.mlp == "swiglu" else 1), bias=config.bias)
        self.out = Linear(config.mlp_width, config.d_model, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.kind == "swiglu":
            gate, x = x.chunk(2, dim=-1)
            return self.out(F.silu(gate) * x)
        if self.kind == "relu2":
            x = F.relu(x)
            return self.out(x * x)  # CUDA's autocast would run square() in fp32
        return self.out(F.gelu(x))


class Rotary:
    """The angles of one forward pass. Not a tuple of tensors, which FSDP would cast down on its way into a block."""

    def __init__(self, positions: Tensor, config: GPTConfig) -> None:
        exponents = torch.arange(0, config.head_dim, 2, device=positions.device).float() / config.head_dim
        angles = positions[..., None, None] * (1 / config.rotary_base**exponents)
        cos, sin = angles.cos(), angles.sin()
        self.cos, self.sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def turn(self, x: Tensor) -> Tensor:
        """Rotate (batch, time, head, feature), pairing each feature with its match in the other half."""
        return x * self.cos + x.roll(x.size(-1) // 2, dims=-1) * self.sin


class KVCache:
    """The keys and values that one block has seen, as (batch, head, time, feature)."""

    def __init__(self) -> None:
        self.seen: tuple[Tensor, Tensor] | None = None

    @property
    def length(self) -> int:
        return 0 if self.seen is None else self.seen[0].size(2)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.seen is not None:
            keys, values = torch.cat([self.seen[0], keys], dim=2), torch.cat([self.seen[1], values], dim=2)
        self.seen = keys, values
        return self.seen


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "layernorm":
        return nn.LayerNorm(config.d_model, NORM_EPS, bias=config.bias)
    return RMSNorm(config.d_model, NORM_EPS)


class RMSNorm(nn.RMSNorm):
    """Under autocast, queries and keys are narrower than the weight, and torch's fused kernel wants them alike."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, list(self.normalized_shape), self.weight.type_as(x), self.eps)
