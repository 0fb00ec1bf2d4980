"""The names that a recipe can use. A component is one class or function, and one line here.

A user's own are registered from a file in `code_paths`:

    @registry.callbacks.register("mine")
    class Mine(composer.Callback): ...
"""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from data_tools.common.errors import InputError

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Registry(dict[str, str | Callable[..., Any]]):
    """Name -> a builder, or `module:name` for one that is imported when it is needed."""

    def __init__(
        self, kind: str, entries: dict[str, str], reserved: Iterable[str] = (), unsuited: dict[str, str] | None = None
    ) -> None:
        super().__init__(entries)
        self.kind = kind
        self.reserved = set(reserved)  # arguments that we pass, and that a recipe cannot
        self.unsuited = unsuited or {}  # Composer's components that would be silently wrong here, with the reason

    def register(self, name: str) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            if isinstance(self.get(name), str):
                raise InputError(f"The {self.kind} '{name}' is built in. Register yours under another name.")
            self[name] = builder
            return builder

        return add

    def load(self, name: str) -> Callable[..., Any]:
        target = self[name]
        return pkgutil.resolve_name(target) if isinstance(target, str) else target


models = Registry("model", {})
models |= {
    "gpt": "composer_lm.models.gpt.config:GPTConfig",
    "hf_causal_lm": "composer_lm.models.hf.config:HFCausalConfig",
    "hf_classifier": "composer_lm.models.classifier.config:ClassifierConfig",
    "mpt": "composer_lm.models.mpt.config:MPTConfig",
}

tasks = Registry("task", {}, reserved=["network", "tokenizer", "teacher", "settings", "label_counts"])
tasks |= {
    "causal_lm": "composer_lm.tasks.causal_lm:CausalLM",
    "classification": "composer_lm.tasks.classification:Classifier",
    "distillation": "composer_lm.tasks.distillation:DistillingLM",
    "dpo": "composer_lm.tasks.dpo:DPO",
    "grpo": "composer_lm.tasks.grpo:GRPO",
}

# For `grpo`: (prompt, completion, answer) -> a number.
rewards = Registry("reward", {})
rewards |= {
    "exact_match": "composer_lm.tasks.rewards:exact_match",
    "number_match": "composer_lm.tasks.rewards:number_match",
}

evaluators = Registry("evaluator", {})

optimizers = Registry("optimizer", {}, reserved=["params", "model"])
optimizers |= {
    "adamw": "composer_lm.optim.optimizers:adamw",
    "anyprecision_adamw": "composer_lm.optim.any_precision:AnyPrecisionAdamW",
    "decoupled_adamw": "composer_lm.optim.optimizers:decoupled_adamw",
    "decoupled_lionw": "composer_lm.optim.optimizers:decoupled_lionw",
    "lion": "composer_lm.optim.optimizers:Lion",
    "muon": "composer_lm.optim.muon:Muon",
    "paged_adamw": "composer_lm.optim.optimizers:paged_adamw",
    "sgd": "composer_lm.optim.optimizers:sgd",
    "decoupled_sgdw": "composer_lm.optim.optimizers:decoupled_sgdw",
}

schedulers = Registry("scheduler", {}, reserved=["total_steps"])
schedulers |= {
    "constant": "composer.optim.scheduler:ConstantScheduler",
    "constant_with_warmup": "composer.optim.scheduler:ConstantWithWarmupScheduler",
    "cosine": "composer.optim.scheduler:CosineAnnealingScheduler",
    "cosine_with_warmup": "composer.optim.scheduler:CosineAnnealingWithWarmupScheduler",
    "cosine_with_restarts": "composer.optim.scheduler:CosineAnnealingWarmRestartsScheduler",
    "exponential": "composer.optim.scheduler:ExponentialScheduler",
    "infinite": "composer_lm.optim.schedules:Infinite",
    "inv_sqrt_with_warmup": "composer_lm.optim.schedules:InverseSquareRoot",
    "linear": "composer.optim.scheduler:LinearScheduler",
    "linear_decay_with_warmup": "composer.optim.scheduler:LinearWithWarmupScheduler",
    "multistep": "composer.optim.scheduler:MultiStepScheduler",
    "multistep_with_warmup": "composer.optim.scheduler:MultiStepWithWarmupScheduler",
    "polynomial": "composer.optim.scheduler:PolynomialScheduler",
    "polynomial_with_warmup": "composer.optim.scheduler:PolynomialWithWarmupScheduler",
    "step": "composer.optim.scheduler:StepScheduler",
    "warmup_stable_decay": "composer_lm.optim.schedules:WarmupStableDecay",
}

algorithms = Registry("algorithm", {})
algorithms |= {
    "ema": "composer_lm.algorithms.averaging:EMA",
    "embeddings_first": "composer_lm.algorithms.freezing:EmbeddingsFirst",
    "gradient_clipping": "composer_lm.algorithms.clipping:GradientClipping",
    "low_precision_layernorm": "composer.algorithms.low_precision_layernorm:LowPrecisionLayerNorm",
    "seq_length_warmup": "composer_lm.algorithms.length_warmup:SeqLengthWarmup",
    "skip_step": "composer_lm.algorithms.skip_step:SkipStep",
    "swa": "composer_lm.algorithms.averaging:SWA",
}
algorithms.unsuited = {
    "alibi": "it rewrites Hugging Face's BERT and GPT-2 only. Choose `model.positions` instead.",
    "gated_linear_units": "it rewrites Hugging Face's BERT only. Set `model.mlp: swiglu` instead.",
    "label_smoothing": "it needs the whole logits tensor, which our loss never holds. Remove it.",
    "layer_freezing": "Composer cannot resume a run that uses it. Remove it.",
    "sam": "Composer cannot resume a run that uses it. Remove it.",
}

callbacks = Registry("callback", {}, reserved=["metrics"])
callbacks |= {
    "activation_monitor": "composer_lm.callbacks.norms:ActivationMonitor",
    "early_stopping": "composer_lm.callbacks.early_stopping:EarlyStopping",
    "free_outputs": "composer.callbacks.free_outputs:FreeOutputs",
    "generate": "composer_lm.callbacks.samples:Samples",
    "histograms": "composer_lm.callbacks.norms:Histograms",
    "lr_monitor": "composer.callbacks.lr_monitor:LRMonitor",
    "memory_monitor": "composer.callbacks.memory_monitor:MemoryMonitor",
    "memory_snapshot": "composer.callbacks.memory_snapshot:MemorySnapshot",
    "nan_monitor": "composer.callbacks.nan_monitor:NaNMonitor",
    "oom_observer": "composer.callbacks.oom_observer:OOMObserver",
    "optimizer_monitor": "composer_lm.callbacks.norms:OptimizerMonitor",
    "rewind": "composer_lm.callbacks.rewind:Rewind",
    "runtime_estimator": "composer.callbacks.runtime_estimator:RuntimeEstimator",
    "speed_monitor": "composer.callbacks.speed_monitor:SpeedMonitor",
    "system_metrics_monitor": "composer.callbacks.system_metrics_monitor:SystemMetricsMonitor",
    "threshold_stopper": "composer_lm.callbacks.early_stopping:ThresholdStopper",
}
callbacks.unsuited = {
    "checkpoint_saver": "its checkpoints would not be verified. Set `save_folder` and `save_interval` instead.",
    "early_stopper": "it forgets its patience on resume. Use `early_stopping` instead.",
}

GPU_CALLBACKS = ("memory_monitor", "memory_snapshot", "oom_observer")  # elsewhere they would do nothing, silently

loggers = Registry("logger", {}, reserved=["run_dir"])
loggers |= {
    "cometml": "composer.loggers.cometml_logger:CometMLLogger",
    "file": "composer_lm.loggers.text_file:text_file",
    "in_memory": "composer.loggers.in_memory_logger:InMemoryLogger",
    "mlflow": "composer_lm.loggers.mlflow_run:MLflow",
    "neptune": "composer.loggers.neptune_logger:NeptuneLogger",
    "slack": "composer.loggers.slack_logger:SlackLogger",
    "tensorboard": "composer_lm.loggers.event_files:TensorBoard",
    "wandb": "composer_lm.loggers.weights_and_biases:WandB",
}

# The sections of a recipe that name one component, and those that list several.
NAMED = {"model": models, "task": tasks, "optimizer": optimizers, "scheduler": schedulers}
COLLECTIONS = {"evaluators": evaluators, "algorithms": algorithms, "callbacks": callbacks, "loggers": loggers}
SECTIONS = NAMED | COLLECTIONS
