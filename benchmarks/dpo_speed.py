"""DPO beside TRL's: whether the losses and gradients agree, and the time and memory of two epochs.

python -m benchmarks.dpo_speed PREFERENCES [--model NAME] [--pairs N]
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import training
from benchmarks.harness import ROOT, Measured, hardware, measure, peer_environment
from composer_lm.models.loading.trained import load_model
from data_tools.output.inspection import read_masks
from data_tools.pipeline import convert

_BATCH, _SEQ_LEN, _SGD_RATE = 8, 512, 1e-3
_PACKAGES = ["trl==0.20.0", "torch==2.7.0", "transformers==4.53.3", "datasets<4", "accelerate"]


def as_texts(preferences: str, model: str, scratch: Path) -> list[dict[str, str]]:
    """Plain pairs with the chat template applied, so that both trainers score the same tokens. Each adds the EOS."""
    convert([preferences], str(scratch / "all"), tokenizer=model, seq_len=_SEQ_LEN, val_fraction=0)
    eos = AutoTokenizer.from_pretrained(model).eos_token
    return [
        {
            "prompt": row["text"].rpartition(row["targets"][0])[0],
            "chosen": row["targets"][0].removesuffix(eos),
            "rejected": row["rejected_targets"][0].removesuffix(eos),
        }
        for row in read_masks(str(scratch / "all"), "train")
    ]


class Pairs:
    """Some pairs, ready for both trainers."""

    def __init__(self, rows: list[dict[str, str]], model: str, folder: Path) -> None:
        self.model, self.folder, self.file = model, folder, folder.with_suffix(".json")
        self.file.write_text(json.dumps(rows))
        flags = {"seq_len": _SEQ_LEN, "val_fraction": 0, "pair_format": "plain", "keep_special_tokens": True}
        convert([str(self.file)], str(folder / "shards"), tokenizer=model, bos="never", **flags)

    def ours(self, *overrides: str) -> Measured:
        settings = [f"variables.model={self.model}", "max_duration=2ep", "eval_loader=null", "eval_interval=null"]
        return training.ours("dpo.yaml", self.folder / "shards", self.folder / "ours", *settings, *overrides)

    def theirs(self, microbatch: int = _BATCH, **settings: object) -> Measured:
        settings |= {"per_device_train_batch_size": microbatch, "gradient_accumulation_steps": _BATCH // microbatch}
        command = [peer_environment("trl", "trl", _PACKAGES) / "python", ROOT / "benchmarks/trl_peer.py", self.model]
        return measure([*command, self.file, self.folder / "theirs", json.dumps({"num_train_epochs": 2} | settings)])


def compare_gradients(pairs: Pairs) -> None:
    """Two steps of plain SGD on one batch, so that each weight moves by its two gradients."""
    sgd = [f"optimizer={{name: sgd, lr: {_SGD_RATE}}}", "scheduler={name: constant}"]
    pairs.ours(*sgd, "algorithms.gradient_clipping=null", "task.label_smoothing=0.1")
    pairs.theirs(
        optim="sgd", learning_rate=_SGD_RATE, lr_scheduler_type="constant", max_grad_norm=0, label_smoothing=0.1
    )
    rows = map(json.loads, (pairs.folder / "ours/metrics.jsonl").read_text().splitlines())
    print("Our losses:", [round(row["train/loss"], 4) for row in rows if "train/loss" in row])
    print("TRL's:", (pairs.folder / "theirs/losses.json").read_text())
    models = [AutoModelForCausalLM.from_pretrained(name) for name in (pairs.model, pairs.folder / "theirs")]
    models.append(load_model(str(pairs.folder / "ours"), "last").network.to_hf())
    start, theirs, ours = (torch.nn.utils.parameters_to_vector(model.parameters()).detach() for model in models)
    print(f"The weights differ by {(ours - theirs).norm() / (theirs - start).norm():.1e} of how far they moved.")


def compare_speed(pairs: Pairs, count: int) -> None:
    runs = {
        "composer-lm": pairs.ours("save_folder=null"),
        "TRL": pairs.theirs(),
        "TRL, with precompute_ref_log_probs": pairs.theirs(precompute_ref_log_probs=True),
    }
    for name, run in runs.items():
        print(
            f"{name}: {run.seconds:.0f} s, {2 * count / run.seconds:.2f} pairs/s, {run.peak_bytes / 1e6:,.0f} MB. "
            f"We are {run.seconds / runs['composer-lm'].seconds:.2f} times as fast."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preferences")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=64, help="0 compares only the gradients")
    args = parser.parse_args()
    print(f"{args.model} on {hardware()}")
    with tempfile.TemporaryDirectory() as scratch:
        rows = as_texts(args.preferences, args.model, Path(scratch))
        compare_gradients(Pairs(rows[:_BATCH], args.model, Path(scratch, "batch")))
        if timed := rows[: args.pairs]:
            compare_speed(Pairs(timed, args.model, Path(scratch, "timed")), len(timed))


if __name__ == "__main__":
    main()
