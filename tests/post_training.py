"""Tiny preference pairs and problems, and the settings that train on them."""

import random
from pathlib import Path

import pytest
import torch

from composer_lm.models.loading.trained import load_model
from data_tools.pipeline import convert
from tests import runs
from tests.chats import write_rows

SEQ_LEN = 32
REWARDS = f"code_paths=[{Path(__file__).with_name('own_rewards.py')}]"
DPO = ["task={name: dpo, beta: 0.5, label_smoothing: 0.1, sft_weight: 0.3}"]
GRPO = ["task={name: grpo, rewards: {letters: 1, exact_match: 2}, num_generations: 3, max_new_tokens: 6, kl_weight: 2}"]
SGD = ["optimizer={name: sgd, lr: 0.1}", "scheduler={name: constant}", "algorithms.gradient_clipping=null"]


def preferences(count, seed=0):
    """The chosen answer is in lower case. Some begin alike, and some pairs are longer together than a row."""
    chance = random.Random(seed)

    def word(longest):
        return "".join(chance.choices("abcdef", k=chance.randint(1, longest)))

    return [
        {"prompt": f"{word(10)}: ", "chosen": "so" * (n % 2) + word(16), "rejected": "so" * (n % 2) + word(16).upper()}
        for n in range(count)
    ]


def problems(count, seed=0):
    chance = random.Random(seed)
    terms = [(chance.randint(0, 10 ** chance.randint(1, 3)), chance.randint(0, 9)) for _ in range(count)]
    return [{"prompt": f"{a}+{b}= ", "response": str(a + b)} for a, b in terms]


def write(folder, make, count=59, out=None, **flags):
    """59 rows are 7 batches of 8, and 3 to spare."""
    folder.mkdir(parents=True, exist_ok=True)
    train, val = (write_rows(folder / f"{seed}.jsonl", make(n, seed)) for seed, n in enumerate((count, 11)))
    out = out or str(folder / "shards")
    convert([train], out, val=[val], **{"tokenizer": "bytes", "seq_len": SEQ_LEN} | flags)
    return out


def change(run_dir, model):
    """How far the run has moved each weight of a plain transformers model."""
    trained = load_model(str(run_dir), "last").network.to_hf()
    return {name: trained.get_parameter(name) - weight for name, weight in model.named_parameters()}


def assert_close_runs(one, other, tolerance=1e-5):
    for ours, theirs in zip(runs.results(one), runs.results(other), strict=True):
        if ours["step"] == 1:  # every margin is still 0, so rounding decides its sign
            ours["train/preference_accuracy"] = theirs["train/preference_accuracy"] = 0
        assert ours == pytest.approx(theirs, rel=10 * tolerance, abs=tolerance)
    torch.testing.assert_close(runs.weights(one), runs.weights(other), rtol=0, atol=tolerance)
