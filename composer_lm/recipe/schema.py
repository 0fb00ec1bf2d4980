"""The keys of a recipe. The text under each is its reference."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from composer_lm import registry
from composer_lm.recipe import limits
from composer_lm.recipe.benchmarks import MEAN_LABEL, IclTask, by_label, listed_tasks
from composer_lm.recipe.components import Component
from composer_lm.recipe.durations import Duration, Interval, WallTime, parse
from composer_lm.recipe.loaders import EvalLoader, TrainLoader
from composer_lm.recipe.phases import Phase, StepRanges
from composer_lm.recipe.places import BadKey, Place
from composer_lm.recipe.section import Options, Section, Seed, Which
from data_tools.common.errors import did_you_mean
from data_tools.common.storage import is_url


class Fsdp(Section):
    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"] = "FULL_SHARD"
    """`SHARD_GRAD_OP` keeps whole weights and gradients until a step's last backward pass. `NO_SHARD` is DDP."""
    data_parallel_shard_degree: PositiveInt | None = None
    """For `HYBRID_SHARD`: how many ranks share one copy of the model. Default: those of one node."""
    activation_checkpointing: bool | Literal["auto"] = False
    """Recompute each block in the backward pass; `auto` does if a GPU lacks the room otherwise. On one process too."""
    state_dict_type: Literal["full", "sharded"] = "full"
    """Whether rank 0 writes the whole checkpoint, or each rank its part. Either loads anywhere."""
    mixed_precision: Literal["FULL", "DEFAULT", "PURE"] = "DEFAULT"
    """What travels in 16 bits under autocast: nothing, the weights, or the gradients too."""
    init_device: Literal["cpu", "meta"] = "cpu"
    """`meta` shards the model before it has weights. No rank builds it whole; only rank 0 loads pretrained ones."""
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in the host's memory. Honoured on one process too."""

    @model_validator(mode="after")
    def _check(self) -> "Fsdp":
        if self.data_parallel_shard_degree and self.sharding_strategy != "HYBRID_SHARD":
            raise BadKey("data_parallel_shard_degree", "this needs sharding_strategy: HYBRID_SHARD. Set that too.")
        if self.cpu_offload and self.sharding_strategy == "NO_SHARD":
            raise BadKey("cpu_offload", "DDP cannot offload. Set sharding_strategy: FULL_SHARD.")
        return self


class Compile(Section):
    backend: str = "inductor"
    """One of `torch.compiler.list_backends()`."""
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None = None
    """A preset of Inductor's options. The two with CUDA graphs allow only one microbatch a step."""
    options: dict[str, str | int | bool] | None = None
    """Or those options, one by one."""
    fullgraph: bool = False
    """Fail at a graph break. Under FSDP this holds within each block."""
    dynamic: bool | None = None
    """Whether a graph takes any shape. Default: only once a second shape has come."""

    @model_validator(mode="after")
    def _check(self) -> "Compile":
        if self.mode and self.options is not None:
            raise BadKey("options", "`mode` sets these already. Keep one of the two.")
        return self

    @property
    def uses_cuda_graphs(self) -> bool:
        is_preset = self.mode in ("reduce-overhead", "max-autotune")
        return is_preset or self.backend == "cudagraphs" or bool((self.options or {}).get("triton.cudagraphs"))


class Profiler(Section):
    skip: NonNegativeInt = 5
    """Steps to let pass after each start or resume."""
    steps: PositiveInt = 3
    """Steps to trace."""
    record_shapes: bool = False
    """Record the shapes of each operator's inputs."""
    profile_memory: bool = False
    """Record allocations."""
    with_stack: bool = False
    """Record Python's calls."""


class ParamGroup(Section):
    param_str_match: str
    """A regular expression, searched for in each parameter's name."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """Default: the optimizer's."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Default: the optimizer's, and none for biases and norms."""
    fixed_lr: bool = False
    """Keep its learning rate out of the schedule."""

    @field_validator("param_str_match")
    @classmethod
    def _check(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}. Correct it.") from None


class Grouping(Section):
    """The options that every optimizer takes."""

    param_groups: list[ParamGroup] = []
    """Parameters with settings of their own. The first group that matches counts."""
    decay_embeddings: bool = True
    """Whether weight decay reaches the embeddings."""


class Distillation(Section):
    teacher: str
    """A run, a checkpoint, or a Hugging Face name or folder, with the data's tokenizer."""
    mode: Literal["soft", "hard"] = "soft"
    """KL divergence from the teacher's distribution, or cross-entropy on its top token."""
    temperature: PositiveFloat | None = None
    """For `soft`; 1 by default. The divergence is multiplied by its square."""
    weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The teacher's share of the loss. The rest is the ordinary loss."""

    @model_validator(mode="after")
    def _check(self) -> "Distillation":
        if self.temperature and self.mode == "hard":
            raise BadKey("temperature", "the top token does not depend on it. Remove it, or set mode: soft.")
        return self


class Best(Section):
    monitor: str | None = None
    """The metric. Default: that of `early_stopping`, or else the first evaluation's loss."""
    mode: Literal["min", "max"] | None = None
    """Default: the metric's own direction."""
    keep: NonNegativeInt = 1
    """How many of the best checkpoints to keep."""


class Recipe(Section):
    variables: Options = {}
    """Your own values, for use elsewhere as `${variables.NAME}`."""
    code_paths: list[str] = []
    """Python files that register components. Relative to the recipe that names them."""
    run_name: str
    """Default: the recipe's file name."""
    run_dir: str
    """The run folder. Default: `runs/${run_name}`."""
    seed: Seed = 17
    """Seeds the weights, the order of the data and dropout."""
    max_seq_len: Annotated[int, Field(ge=2, le=limits.SEQUENCE)] | None = None
    """Default: the shards' row length. A divisor of that cuts each row into several."""
    tokenizer: str | None = None
    """A Hugging Face name or folder, also written `{name: ...}`. Our shards bring their own, which it must equal."""

    model: Options
    """`name`, and that model's options."""
    task: Options | None = None
    """`name`, and that task's options. Default: the one that the model and `distillation` imply."""
    distillation: Distillation | None = None
    """A teacher to learn from."""
    train_loader: TrainLoader
    """The training data."""
    phases: list[Phase] = []
    """Changes to the mixture or the batch size. Each holds from its start until the next."""
    skip_batches: StepRanges = []
    """Ranges of steps, as in `[[1200, 1400]]`, whose batches are passed over. The run keeps its length."""
    eval_loader: list[EvalLoader] = []
    """One loader, or a list with labels."""
    evaluators: dict[str, Options] = {}
    """Further evaluations, as options by name. Their metrics' names begin with that name."""
    icl_tasks: list[IclTask] = []
    """Benchmarks: files, or mappings with more settings, or a YAML file that has this key."""
    test_loader: EvalLoader | None = None
    """Scored once, after training. Default: any `test` split of the first evaluation's or the training shards."""
    test_checkpoint: Literal["auto", "best", "last", "none"] = "auto"
    """The weights that it is scored with. `auto` is the best checkpoint if one is kept, else the last."""
    optimizer: Options = {"name": "adamw"}
    """`name`, that optimizer's options, and `param_groups` and `decay_embeddings`."""
    scheduler: Options = {"name": "constant"}
    """`name`, and that schedule's options."""
    algorithms: dict[str, Options] = {}
    """Options by name."""
    callbacks: dict[str, Options] = {}
    """Options by name."""
    loggers: dict[str, Options] = {}
    """Options by name."""

    max_duration: Duration
    """How long to train."""
    eval_interval: Duration | None = None
    """How often to evaluate. The last step is always evaluated."""
    icl_interval: Duration | None = None
    """How often to score `icl_tasks`, beside the last step. Default: `eval_interval`."""
    eval_first: bool = False
    """Evaluate before training too, as step 0. That is never the best step."""
    eval_subset_num_batches: PositiveInt | Literal[-1] = -1
    """Score only this many batches of each `eval_loader`. Unlike `max_rows`, that depends on the ranks."""
    console_log_interval: Interval = "10s"
    """How often to print a line of progress when stderr is not a terminal."""

    global_train_batch_size: Annotated[int, Field(gt=0, le=limits.BATCH_ROWS)]
    """Rows in each optimizer step, over all ranks."""
    device_train_microbatch_size: PositiveInt | Literal["auto"] = "auto"
    """Rows in each forward pass. It changes memory and speed, not the result. `auto` shrinks if memory runs out."""
    device_eval_batch_size: Annotated[int, Field(gt=0, le=limits.BATCH_ROWS)] | None = None
    """Default: the training microbatch."""
    device: Literal["auto", "cpu", "gpu", "mps", "tpu", "hpu", "neuron"] = "auto"
    """`auto` takes a CUDA GPU, or else on one process Apple's MPS, or else the CPU. Only the CPU has been run."""
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16", "bf16"] = "auto"
    """`auto` is `amp_bf16` where the GPU has it, else `amp_fp16`, and fp32 on a CPU. `bf16` keeps no fp32 copy."""
    tf32: bool = True
    """Let a GPU that has TF32 use it for fp32 products."""
    peak_flops: PositiveFloat | None = None
    """The most FLOP/s that one rank's device can do, for MFU. Default: a known GPU's figure, or a CPU's as measured."""
    compile_config: Compile | None = None
    """The options of `torch.compile`; `{}` turns it on."""
    profiler: Profiler | None = None
    """Write a trace of a few steps to `traces/` in the run folder; `{}` turns it on."""
    fsdp_config: Fsdp | None = None
    """How to shard the model over ranks. Null means DDP."""
    dist_timeout: PositiveFloat = 1800
    """Seconds that a rank waits for the others."""

    save_folder: str | None
    """A folder or URL for checkpoints. Default: `${run_dir}/checkpoints`. Null saves nothing."""
    save_interval: Interval | None = None
    """How often to save. The last step is always saved."""
    save_num_checkpoints_to_keep: PositiveInt | Literal[-1] = -1
    """How many of the newest checkpoints to keep; -1 keeps them all."""
    save_milestone_interval: Duration | None = None
    """How often to save a checkpoint that is kept for good."""
    save_best: Best = Best()
    """Which checkpoints are kept for their scores."""
    save_overwrite: bool = False
    """With `autoresume: false`, replace an earlier run's checkpoints and export instead of refusing to start."""
    autoresume: bool = True
    """Resume from the newest good checkpoint in `save_folder`."""
    resume_from: Which | None = None
    """Go back to `best` or to a step, and remove the later checkpoints. It acts once, when it is set or changed."""
    max_wall_time: WallTime | None = None
    """Save and exit as if preempted after this long, as in `3h50min`."""
    load_path: str | None = None
    """A run or a checkpoint to start from, if this run has no checkpoint of its own."""
    load_which: Which | None = None
    """`best`, `last` or a step of the run at `load_path`. Default: the best if it was kept, else the last."""
    load_weights_only: bool = False
    """Take only the weights from `load_path`, and start at step 0."""
    export_folder: str | None = None
    """A folder or URL that gets the model when the run finishes, as from `composer-lm export`."""
    export_which: Literal["auto", "last"] = "auto"
    """The weights that it gets. `auto` is the best checkpoint if one is kept, else the last."""
    export_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type that they are stored in."""

    fast_dev_run: bool | PositiveInt = False
    """Do this many batches (3 if true) of training, evaluation and testing, and a save. Nothing is kept or tracked."""
    deterministic: bool = False
    """Allow only deterministic kernels, which on a GPU are slower."""
    debugger_port: Annotated[int, Field(ge=1024, lt=65000)] | None = None
    """Wait for a debugpy client on this port of 127.0.0.1. Only each machine's first rank does."""

    _place: Place = Place()

    @field_validator("eval_loader", "phases", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, dict) else [] if given is None else given

    @field_validator("icl_tasks", mode="before")
    @classmethod
    def _listed_tasks(cls, given: Any) -> Any:
        return listed_tasks(given)

    @field_validator("variables", *registry.COLLECTIONS, mode="before")
    @classmethod
    def _null_is_empty(cls, given: Any) -> Any:
        return {} if given is None else given

    @field_validator("test_checkpoint", mode="before")
    @classmethod
    def _null_is_none(cls, given: Any) -> Any:
        return "none" if given is None else given

    @field_validator("test_loader", mode="before")
    @classmethod
    def _test_split(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("dataset"), dict):
            return given | {"label": given.get("label") or "test", "dataset": {"split": "test"} | given["dataset"]}
        return given

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        if isinstance(given, dict) and list(given) != ["name"]:
            raise ValueError(f"a tokenizer has only a `name`, not {', '.join(map(str, given))}. Remove the rest.")
        return given["name"] if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_together(self) -> "Recipe":
        if parse(self.max_duration)[1] == "dur":
            raise BadKey("max_duration", "the run cannot be a fraction of itself. Use ba, ep, sp or tok.")
        if is_url(self.run_dir):
            raise BadKey("run_dir", "this must be a local folder. Give the URL as `save_folder`.")
        for key in ("load_which", "load_weights_only"):
            if getattr(self, key) and not self.load_path:
                raise BadKey(key, "there is nothing to load. Set `load_path` too.")
        if self.export_folder and not self.save_folder:
            raise BadKey("export_folder", "the model is exported from a checkpoint. Set save_folder too.")
        if self.save_overwrite and self.autoresume:
            raise BadKey("save_overwrite", "a run that resumes overwrites nothing. Set autoresume=false too.")
        if self.icl_interval and not self.icl_tasks:
            raise BadKey("icl_interval", "there is no benchmark to score. Add icl_tasks.")
        stops_early = self.callbacks.keys() & {"early_stopping", "threshold_stopper"}
        if stops_early and not (self.eval_interval or self.icl_interval):
            raise BadKey("callbacks", "a run that is evaluated only at its end cannot stop early. Set eval_interval.")
        if "rewind" in self.callbacks and not self.save_folder:
            raise BadKey("callbacks", "`rewind` goes back to a checkpoint, and there are none. Set save_folder.")
        if self.algorithms.keys() >= {"ema", "swa"}:
            raise BadKey("algorithms", "a run keeps one average of its weights. Choose `ema` or `swa`.")
        if self.test_checkpoint == "best" and not (self.evaluates and self.save_folder and self.save_best.keep):
            raise BadKey("test_checkpoint", "no best checkpoint is kept. Set it to last, or evaluate and save.")
        if self.test_checkpoint == "none" and self.test_loader:
            raise BadKey("test_loader", "test_checkpoint is none, so this would not be scored. Remove one of the two.")
        if self.eval_first and not self.evaluates:
            raise BadKey("eval_first", "there is nothing to evaluate. Add an eval_loader.")
        loaders = [*self.eval_loader, *([self.test_loader] if self.test_loader else [])]
        prefixes = ["train", *(loader.prefix for loader in loaders)]
        if len(set(prefixes)) < len(prefixes):
            raise BadKey("eval_loader", "each loader needs a `label` of its own, other than 'train'. Add one.")
        for name in self.evaluators.keys() & {*prefixes, "test"}:
            raise BadKey("evaluators", f"'{name}' is the label of a split's metrics. Register it under another name.")
        labels = {*by_label(self.icl_tasks), *([MEAN_LABEL] if self.icl_tasks else [])}
        for label in labels & {*prefixes, "test", *self.evaluators}:
            raise BadKey("icl_tasks", f"other metrics have the label '{label}'. Give one of the two another `label`.")
        return self

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_loader or self.evaluators or self.icl_tasks)

    @property
    def batch_sizes(self) -> dict[str, int]:
        """Each global batch size, by its key."""
        sizes = {f"phases.{n}.global_train_batch_size": p.global_train_batch_size for n, p in enumerate(self.phases)}
        return {"global_train_batch_size": self.global_train_batch_size} | {k: v for k, v in sizes.items() if v}

    def place(self, key: str) -> Place:
        return self._place / key

    @property
    def grouping(self) -> Grouping:
        with self.place("optimizer").blamed_for(ValueError):
            return Grouping(**{key: value for key, value in self.optimizer.items() if key in Grouping.model_fields})

    def component(self, section: str) -> Component:
        """The component that a section names: the model, the task, the optimizer or the scheduler."""
        shared = Grouping.model_fields if section == "optimizer" else ()
        options = {key: value for key, value in getattr(self, section).items() if key not in shared}
        if "name" not in options:
            raise self.place(section).error(f"`name` is missing. {did_you_mean('', registry.SECTIONS[section])}")
        return Component(registry.SECTIONS[section], str(options.pop("name")), options, self.place(section))

    def components(self, section: str) -> list[Component]:
        """The components that a section lists: the evaluators, the algorithms, the callbacks or the loggers."""
        return [
            Component(registry.SECTIONS[section], name, options, self.place(section) / name)
            for name, options in getattr(self, section).items()
        ]

    def all_components(self) -> list[Component]:
        named = [self.component(section) for section in registry.NAMED if getattr(self, section) is not None]
        return named + [component for section in registry.COLLECTIONS for component in self.components(section)]
