"""`bench`: find the fastest settings for a recipe on this machine, by short runs on random tokens."""

import itertools
import json
import logging
import math
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from composer_lm.data.mixture import Mixture
from composer_lm.distributed.world import World, train_command
from composer_lm.recipe import limits
from composer_lm.recipe.loading import load_recipe
from composer_lm.recipe.schema import Recipe
from composer_lm.tasks.choice import POST_TRAINING
from composer_lm.training.job import Job
from composer_lm.workflows.bench.synthetic import write_random_shards
from composer_lm.workflows.own_process import in_own_process
from data_tools.common.errors import Failure, InputError

log = logging.getLogger(__name__)

OUT_OF_MEMORY = "out of memory"
_WARM_UP = 3  # steps that compile, and fill the allocator's caches
_MOST_TOKENS = 1 << 16  # a larger microbatch keeps no device busier
_MOST_RANDOM_TOKENS = 10**10  # they are written to the disk
_SIZES_THAT_FIT = 2
_SHAPE_WITHOUT_DATA = 2048, 50257
_HEADER = "microbatch  precision  sharding       checkpointing  compile    tokens/s     MFU  peak memory"
# What would reach outside the trial's folder, or cannot work in a run of a few steps.
_SET_TO_NULL = (
    "eval_loader evaluators eval_interval loggers tokenizer max_wall_time save_folder save_interval resume_from "
    "load_path load_which callbacks test_loader test_checkpoint export_folder debugger_port profiler icl_tasks "
    "icl_interval phases skip_batches"
)
_ISOLATED = (
    *(f"{key}=null" for key in _SET_TO_NULL.split()),
    *(f"{key}=false" for key in ("load_weights_only", "eval_first", "fast_dev_run")),
    "export_which=auto",
    "save_best={}",
    "scheduler={name: constant}",
)


@dataclass(frozen=True)
class Setting:
    precision: str
    sharding: str | None  # None on one rank
    checkpointing: bool
    compile: bool
    microbatch: int = 1

    def overrides(self, recipe: Recipe) -> list[str]:
        has_degree = recipe.fsdp_config and recipe.fsdp_config.data_parallel_shard_degree
        compile_on = [] if recipe.compile_config else ["compile_config={}"]  # or the recipe's own options stay
        return [
            f"device_train_microbatch_size={self.microbatch}",
            f"precision={self.precision}",
            *([f"fsdp_config.sharding_strategy={self.sharding}"] if self.sharding else []),
            *(["fsdp_config.data_parallel_shard_degree=null"] if self.sharding and has_degree else []),
            f"fsdp_config.activation_checkpointing={json.dumps(self.checkpointing)}",
            *(compile_on if self.compile else ["compile_config=null"]),
        ]

    def __str__(self) -> str:
        checkpointing, compiled = ("on" if switch else "off" for switch in (self.checkpointing, self.compile))
        return f"{self.microbatch:>10}  {self.precision:<11}{self.sharding or '-':<15}{checkpointing:<15}{compiled:<7}"


@dataclass(frozen=True)
class Speed:
    tokens_per_sec: float
    peak_bytes: int
    mfu: float | None = None

    def __str__(self) -> str:
        mfu = f"{self.mfu:.1%}" if self.mfu else "-"
        return f"{self.tokens_per_sec:12,.0f}{mfu:>8}{self.peak_bytes / 1e9:10.2f} GB"


Outcome = Speed | str  # or why there is none


@dataclass(frozen=True)
class Grid:
    """The values to try. An empty axis takes those that make sense on this machine."""

    microbatch: Sequence[int] = ()
    precision: Sequence[str] = ()
    sharding: Sequence[str] = ()
    checkpointing: Sequence[bool] = ()
    compile: Sequence[bool] = ()

    def settings(self, gpus: int, ranks: int, offloads: bool = False) -> list[Setting]:
        if self.sharding and ranks == 1:
            raise InputError("One rank has nothing to shard. Raise --ranks, or leave --sharding out.")
        if 0 < gpus < ranks:
            raise InputError(f"{ranks} ranks need as many GPUs, and torch finds {gpus}. Lower --ranks.")
        can_compile = any(map(shutil.which, ("g++", "clang++")))
        shardings: Sequence[str | None] = (None,)
        if ranks > 1:
            shardings = (*(() if offloads else ("NO_SHARD",)), "SHARD_GRAD_OP", "FULL_SHARD")
        combinations = itertools.product(
            self.precision or _precisions(gpus),
            self.sharding or shardings,
            self.checkpointing or (False, True),
            self.compile or ((False, True) if can_compile else (False,)),
        )
        return [Setting(*values) for values in combinations]


def bench(
    path: str,
    overrides: Sequence[str],
    grid: Grid,
    *,
    steps: int = 5,
    ranks: int | None = None,
    seq_len: int | None = None,
    vocab_size: int | None = None,
) -> Iterator[str]:
    """The lines of a table, each as its trial ends, and then the overrides that win."""
    recipe = load_recipe(path, overrides)
    own_seq_len, own_vocab_size = _shape(recipe)
    seq_len, vocab_size = seq_len or own_seq_len, vocab_size or own_vocab_size
    if vocab_size > limits.VOCABULARY:
        raise InputError(f"--vocab-size is over the limit of {limits.VOCABULARY:,}. Lower it.")
    if (_WARM_UP + steps) * recipe.global_train_batch_size * seq_len > _MOST_RANDOM_TOKENS:
        raise InputError(
            f"A trial would be over the limit of {_MOST_RANDOM_TOKENS:,} tokens. "
            "Lower --steps, --seq-len or global_train_batch_size."
        )
    if recipe.task and recipe.task["name"] in POST_TRAINING:
        raise recipe.place("task").error(
            "random tokens cannot stand in for its data. To time the model, set task=null."
        )
    gpus = 0 if recipe.device == "cpu" else int(_ask_torch("cuda.device_count()"))
    if recipe.device == "gpu" and not gpus:
        raise recipe.place("device").error("torch finds no GPU on this machine. Set device=auto.")
    ranks, length = ranks or gpus or 1, _WARM_UP + steps
    settings = grid.settings(gpus, ranks, bool(recipe.fsdp_config and recipe.fsdp_config.cpu_offload))
    with tempfile.TemporaryDirectory(prefix="composer-lm-bench-") as scratch:
        shards = Path(scratch, "shards")
        common = [
            *overrides,
            *_ISOLATED,
            f"train_loader.dataset={json.dumps({'local': str(shards), 'shuffle': True})}",
            f"max_seq_len={seq_len}",
            f"max_duration={length}ba",
        ]
        if "seq_length_warmup" in recipe.algorithms:  # it would time shorter rows than most of the run has
            common.append("algorithms.seq_length_warmup=null")
        write_random_shards(shards, length * recipe.global_train_batch_size, seq_len, vocab_size)
        # A mistake is reported once, not by every trial.
        recipes = [load_recipe(path, [*common, *setting.overrides(recipe)]) for setting in settings]
        rows = Job.prepare(recipes[0], World(size=ranks, local_size=ranks)).device_batch_size
        if max(grid.microbatch, default=1) > rows:
            raise InputError(f"A rank gets {rows} rows a step. Lower --microbatch, or raise global_train_batch_size.")
        in_own_process(partial(_check, path, common, ranks))
        clock = str(Path(__file__).with_name("trial_clock.py"))
        command = [*train_command(ranks), path, *common, f"code_paths={json.dumps([*recipe.code_paths, clock])}"]
        log.info(
            f"{steps} steps of {recipe.global_train_batch_size} x {seq_len:,} tokens from a vocabulary of "
            f"{vocab_size:,}, on {ranks} {'GPU' if gpus else 'CPU'} rank(s). Peak memory is the first rank's."
        )
        yield _HEADER
        speeds = {}
        sizes, enough = (grid.microbatch, math.inf) if grid.microbatch else (_halvings(rows, seq_len), _SIZES_THAT_FIT)
        for setting, outcome in search(settings, sizes, enough, partial(_trial, command, recipe, Path(scratch))):
            if isinstance(outcome, Speed):
                speeds[setting] = outcome.tokens_per_sec
            yield f"{setting}{outcome}" if setting in speeds else f"{setting}  {outcome}"
    if not speeds:
        raise Failure("No trial finished. The table says why; if memory ran out, try more ranks or a shorter row.")
    yield f"\nFastest: {' '.join(max(speeds, key=speeds.__getitem__).overrides(recipe))}"


def search(
    settings: Sequence[Setting], sizes: Sequence[int], enough: float, trial: Callable[[Setting], Outcome]
) -> Iterator[tuple[Setting, Outcome]]:
    """Try each setting at one microbatch size after another, until `enough` of them have not run out of memory."""
    for setting in settings:
        fitted = 0
        for size in sizes:
            if fitted < enough:
                sized = replace(setting, microbatch=size)
                outcome = trial(sized)
                fitted += outcome != OUT_OF_MEMORY
                yield sized, outcome


def _check(path: str, overrides: list[str], ranks: int) -> None:
    from composer_lm.training.components import check_job

    check_job(Job.prepare(load_recipe(path, overrides), World(size=ranks, local_size=ranks)))


def _trial(command: list[str], recipe: Recipe, scratch: Path, setting: Setting) -> Outcome:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    reading = folder / "reading.json"
    clock = {"trial_clock": {"file": str(reading), "warm_up": _WARM_UP}}
    own = [*setting.overrides(recipe), f"run_dir={folder / 'run'}", f"callbacks={json.dumps(clock)}"]
    done = subprocess.run([*command, *own], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode or not reading.exists():
        return cause_of_failure(done.returncode, done.stdout)
    speed = Speed(**json.loads(reading.read_text()))
    logged = json.loads((folder / "run/summary.json").read_text())["metrics"]
    if "throughput/mfu" not in logged:
        return speed
    # The run's own figure may include the warm-up, but it gives the MFU of one token a second.
    return replace(speed, mfu=speed.tokens_per_sec * logged["throughput/mfu"] / logged["throughput/tokens_per_sec"])


def cause_of_failure(status: int, output: str) -> str:
    signs = (OUT_OF_MEMORY, "can't allocate memory", "memoryerror", "perhaps for lack of memory")
    if status == -signal.SIGKILL or any(sign in output.lower() for sign in signs):  # the kernel kills silently
        return OUT_OF_MEMORY
    errors = [line.strip().removeprefix("error: ") for line in output.splitlines() if "error: " in line.lower()]
    return f"failed: {errors[-1] if errors else f'exit status {status}'}"


def _shape(recipe: Recipe) -> tuple[int, int]:
    """The row length and the vocabulary of the recipe's data, if that is there."""
    try:
        manifest = Mixture.find(recipe.train_loader.dataset, None).first.manifest
        seq_len, vocab_size = manifest.seq_len, manifest.tokenizer.vocab_size
    except InputError:
        seq_len, vocab_size = _SHAPE_WITHOUT_DATA
    return recipe.max_seq_len or seq_len, recipe.model.get("vocab_size", vocab_size)


def _halvings(rows: int, seq_len: int) -> list[int]:
    sizes = dict.fromkeys(math.ceil(rows / 2**n) for n in range(rows.bit_length() + 1))
    return [size for size in sizes if size * seq_len <= _MOST_TOKENS or size == 1]


def _precisions(gpus: int) -> tuple[str, ...]:
    if not gpus:
        return ("fp32",)
    has_bf16 = _ask_torch("cuda.is_bf16_supported(including_emulation=False)") == "True"
    return ("amp_bf16", "bf16") if has_bf16 else ("amp_fp16",)


def _ask_torch(expression: str) -> str:
    """Evaluate it in another process, so that this one holds none of the memory that trials need."""
    command = [sys.executable, "-c", f"import torch; print(torch.{expression})"]
    return subprocess.check_output(command, text=True).split()[-1]
