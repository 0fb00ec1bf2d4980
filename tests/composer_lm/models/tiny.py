"""Small models for the tests."""

import torch

from composer_lm.models.gpt.config import GPTConfig

VOCAB, CONTEXT = 53, 16
GPT2 = {"positions": "learned", "norm": "layernorm", "qk_norm": False, "mlp": "gelu", "bias": True}
MIXES = {
    "default": {},
    "gpt2": GPT2 | {"tie_embeddings": True},
    "grouped-relu2": {"n_kv_heads": 2, "mlp": "relu2"},
    "window": {"sliding_window": 5, "n_kv_heads": 2},
}


def config(**switches):
    return GPTConfig(**{"vocab_size": VOCAB, "max_seq_len": CONTEXT, "d_model": 32, "n_layers": 2} | switches)


def model(**switches):
    """Every weight is random: fresh norms and biases would hide a mix-up between them."""
    torch.manual_seed(0)
    network = config(**switches).build()
    for name, parameter in network.named_parameters():
        torch.nn.init.normal_(parameter, mean=1.0 if name.endswith("norm.weight") else 0.0, std=0.2)
    return network.eval()


def tokens(seed=0):
    return torch.randint(VOCAB, (3, CONTEXT), generator=torch.Generator().manual_seed(seed))
