"""A model plug-in with its own block, an auxiliary loss and an export. Train it with examples/sparse_gpt.yaml.

Its MLP is gated by a ReLU, and a penalty on the gates teaches most of them to stay shut.
"""

from dataclasses import dataclass

import torch
from transformers import LlamaForCausalLM

from composer_lm import registry
from composer_lm.models.gpt.config import GPTConfig
from composer_lm.models.gpt.network import GPT, MLP, Attention, Block


@registry.models.register("sparse_gpt")
@dataclass(frozen=True, kw_only=True)
class SparseConfig(GPTConfig):
    sparsity: float = 0.01  # the weight of the penalty

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mlp != "swiglu" or self.qk_norm:
            raise ValueError("sparse_gpt has the shape of a Llama. Set mlp: swiglu and qk_norm: false.")

    def build(self) -> "SparseGPT":
        return SparseGPT(self)


class SparseMLP(MLP):
    """It has the weights of `swiglu`: `up` gives the gates and the values, and `out` mixes them."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gates, values = self.up(x).chunk(2, dim=-1)
        gates = gates.relu()
        self.openness = gates.mean()
        return self.out(gates * values)


class SparseGPT(GPT):
    config: SparseConfig

    def new_block(self) -> Block:
        return Block(self.config, Attention(self.config), SparseMLP(self.config))

    def auxiliary_losses(self) -> dict[str, torch.Tensor]:
        """Training asks for these after each forward pass, and adds them to the loss."""
        return {"sparsity": self.config.sparsity * torch.stack([block.mlp.openness for block in self.blocks]).mean()}

    def to_hf(self) -> LlamaForCausalLM:
        """`GPT` would give a Llama with SiLU gates, and the export would be refused, as its logits differ."""
        with_silu = super().to_hf()
        with_silu.config.hidden_act = "relu"
        model = LlamaForCausalLM(with_silu.config)
        model.load_state_dict(with_silu.state_dict())
        return model.eval()
