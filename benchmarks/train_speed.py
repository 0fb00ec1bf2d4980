"""Steady tokens per second and peak memory on a CPU: ours, LLM Foundry, Hugging Face's Trainer and a plain loop.

    python -m benchmarks.train_speed

Each trains the same GPT-2 (biases, a tied head, no dropout) on the same random tokens in fp32, with AdamW and clipping,
in a process of its own. They take turns at each step; the first two steps are left out, and the rest are averaged.
Our FLOP/s (6N + 12·L·d·context a token) is set against the fastest of the large fp32 matmuls that are timed between
the turns, through torch.mm and through the product that our models use.
"""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import yaml

from benchmarks import training
from benchmarks.harness import ROOT, Command, foundry_environment, hardware
from benchmarks.training import STOPWATCH, WITH_STOPWATCH, WITHOUT_EVAL_OR_SAVING, as_array, plain_loop
from composer_lm.workflows.bench.synthetic import write_random_shards

WARM_UP = 2


@dataclass(frozen=True)
class Work:
    vocab_size: int = 50257
    context: int = 256
    width: int = 256
    heads: int = 4
    layers: int = 4
    batch: int = 8
    microbatch: int = 4
    steps: int = WARM_UP + 12

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items()]

    @property
    def flops_per_token(self) -> int:
        in_matmuls = 12 * self.layers * self.width**2 + self.vocab_size * self.width
        return 6 * in_matmuls + 12 * self.layers * self.width * self.context


def ours(work: Work, shards: Path) -> Command:
    overrides = [
        f"model={{name: gpt, d_model: {work.width}, n_heads: {work.heads}, n_layers: {work.layers}, "
        "positions: learned, norm: layernorm, qk_norm: false, mlp: gelu, bias: true, tie_embeddings: true}",
        "optimizer={name: adamw, lr: 1.0e-3, weight_decay: 0.1}",
        "scheduler={name: constant}",
        "algorithms={gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}}",
        f"global_train_batch_size={work.batch}",
        f"device_train_microbatch_size={work.microbatch}",
        f"max_duration={work.steps}ba",
    ]
    run_dir = Path(tempfile.mkdtemp(dir=shards.parent))
    return training.our_command("gpt.yaml", shards, run_dir, WITH_STOPWATCH, *WITHOUT_EVAL_OR_SAVING, *overrides)


def foundry(work: Work, shards: Path) -> Command:
    dataset = {"local": str(shards), "split": "train", "max_seq_len": work.context, "shuffle": True}
    recipe = {
        "code_paths": [str(STOPWATCH)],
        "max_seq_len": work.context,
        "model": {
            "name": "mpt_causal_lm",
            "init_device": "cpu",
            "d_model": work.width,
            "n_heads": work.heads,
            "n_layers": work.layers,
            "expansion_ratio": 4,
            "max_seq_len": work.context,
            "vocab_size": work.vocab_size,
            "attn_config": {"attn_impl": "torch"},
            "loss_fn": "torch_crossentropy",
        },
        "tokenizer": {"name": str(shards / "tokenizer")},
        "train_loader": {"name": "text", "dataset": dataset, "drop_last": True, "num_workers": 0}
        | {"pin_memory": False, "prefetch_factor": None, "persistent_workers": False},
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-3, "weight_decay": 1e-4},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "max_duration": f"{work.steps}ba",
        "global_train_batch_size": work.batch,
        "device_train_microbatch_size": work.microbatch,
        "device_eval_batch_size": work.microbatch,
        "precision": "fp32",
        "python_log_level": "warning",
    }
    file = shards.with_name("foundry.yaml")
    file.write_text(yaml.safe_dump(recipe))
    return [foundry_environment() / "llmfoundry", "train", file]


def hugging_face(work: Work, shards: Path) -> Command:
    script = ROOT / "benchmarks/hf_trainer.py"
    return [foundry_environment() / "python", STOPWATCH, script, as_array(shards, "train"), *work.flags]


TRAINERS: dict[str, Callable[[Work, Path], Command]] = {
    "foundry": foundry,
    "hugging-face": hugging_face,
    "plain": lambda work, shards: plain_loop(as_array(shards, "train"), *work.flags, "--bias"),
    "compiled": lambda work, shards: plain_loop(as_array(shards, "train"), *work.flags, "--bias", "--compile"),
}


def matmul_peaks() -> dict[str, float]:
    import torch

    from composer_lm.models.ops.matmul import product

    def peak(multiply: Callable[..., object], size: int) -> float:
        a, b = torch.randn(2, size, size)
        return 2 * size**3 / min(timeit.repeat(lambda: multiply(a, b), number=1, repeat=3))

    ways = {"torch.mm": torch.mm, "our product": product}
    return {name: max(peak(multiply, size) for size in (1024, 2048)) for name, multiply in ways.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Work):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--peers", nargs="*", choices=TRAINERS, default=list(TRAINERS))
    sizes = vars(parser.parse_args())
    peers = {name: TRAINERS[name] for name in sizes.pop("peers")}
    work, peaks = Work(**sizes), []
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        write_random_shards(shards, work.batch * work.steps, work.context, work.vocab_size)
        commands = {name: trainer(work, shards) for name, trainer in ({"ours": ours} | peers).items()}
        timed = training.take_turns(commands, Path(scratch), WARM_UP, between=lambda: peaks.append(matmul_peaks()))
    rates = {name: work.batch * work.context / steps.mean for name, steps in timed.items()}
    for name, rate in rates.items():
        print(f"{name:<16}{rate:8.0f} tokens/s{timed[name].peak_bytes / 1e6:8.0f} MB{rates['ours'] / rate:8.2f} x")
    flops = rates["ours"] * work.flops_per_token
    for name in peaks[0]:
        peak = max(each[name] for each in peaks)
        print(f"{flops / 1e9:.1f} GFLOP/s is {flops / peak:.0%} of the {peak / 1e9:.1f} that {name} reaches")


if __name__ == "__main__":
    main()
