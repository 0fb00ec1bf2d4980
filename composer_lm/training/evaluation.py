"""What a job evaluates and when, which steps are its best, and the test after training."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import composer
from composer import Callback, DataSpec, Event, Logger, State

from composer_lm.algorithms.averaging import adopt_averages
from composer_lm.callbacks.early_stopping import EarlyStopping, ThresholdStopper
from composer_lm.callbacks.monitor import BestSteps, Metrics, Monitor
from composer_lm.checkpoints.state_io import load_weights
from composer_lm.checkpoints.store import Checkpoint
from composer_lm.compat import precision_context
from composer_lm.data.collation import Batch
from composer_lm.data.loader import BatchLoader
from composer_lm.data.mixture import Mixture
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.devices import torch_device
from composer_lm.distributed.wrappers import unwrapped
from composer_lm.evals.benchmarks.evaluators import benchmark_evaluators
from composer_lm.evals.evaluator import Evaluator, ShardEvaluator, score_batches
from composer_lm.recipe.durations import Every
from composer_lm.recipe.loaders import EvalLoader
from composer_lm.tasks.task import Tables, Task
from composer_lm.training.dataloaders import batch_loader, data_spec
from composer_lm.training.job import Job
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)


def build_evaluators(job: Job, device: str) -> dict[str, Evaluator]:
    """The evaluators of `eval_loader`, `evaluators` and `icl_tasks`, by the label that prefixes their metrics."""
    subset = job.recipe.eval_subset_num_batches
    evaluators: dict[str, Evaluator] = {}
    for loader, data in job.evals:
        batches = partial(_loader, job, loader, data, device, subset)
        fingerprint = f"{data.fingerprint} {loader.max_rows} {subset}"
        if (loader.max_rows or subset > 0) and _has_another_order_than_released(job, data):
            fingerprint += " interleaved"
        evaluators[loader.prefix] = ShardEvaluator(batches, job.task_class.directions, fingerprint)
    for component in job.recipe.components("evaluators"):
        evaluators[component.name] = evaluator = component.build(job.clock)
        directions = getattr(evaluator, "directions", None)
        if not (isinstance(evaluator, Evaluator) and directions and set(directions.values()) <= {"min", "max"}):
            raise component.place.error("it must be an `Evaluator` whose `directions` give min or max for each metric.")
        evaluator.fingerprint = f"{evaluator.fingerprint} {component.options}"
    return evaluators | benchmark_evaluators(job.benchmarks, torch_device(device), job.recipe.icl_interval)


def _has_another_order_than_released(job: Job, data: Mixture) -> bool:
    """If so, a subset of the data holds other rows than in the first release, and the two scores do not compare."""
    pieces = data.pieces_scored(job.clock.seq_len)
    return len(data.sources) > 1 or not data.passes(pieces, data.rows * pieces)[0].is_whole


def metrics_of(evaluators: dict[str, Evaluator]) -> Metrics:
    named = {f"{label}/{name}": (each, name) for label, each in evaluators.items() for name in each.directions}
    metrics = Metrics({key: evaluator.fingerprint for key, (evaluator, _) in named.items()})
    metrics.directions = {key: evaluator.directions[name] for key, (evaluator, name) in named.items()}
    return metrics


def best_steps(job: Job, metrics: Metrics) -> BestSteps:
    settings, stopping = job.recipe.save_best, job.recipe.callbacks.get("early_stopping", {})
    metric, mode = settings.monitor, settings.mode
    if not metric:
        metric, mode = stopping.get("monitor", next(iter(metrics), None)), mode or stopping.get("mode")
    with job.recipe.place("save_best.monitor").blamed_for(ValueError):
        return BestSteps(Monitor.of(metric, mode, metrics) if metric else None, settings.keep)


def check_stoppers(job: Job, callbacks: list[Callback], evaluators: dict[str, Evaluator]) -> None:
    for stopper in (callback for callback in callbacks if isinstance(callback, EarlyStopping | ThresholdStopper)):
        if not (evaluators[stopper.monitor.metric.rpartition("/")[0]].interval or job.recipe.eval_interval):
            raise job.recipe.place("callbacks").error(
                f"{stopper.monitor.metric} is scored only at the end, so it cannot stop the run. Set eval_interval."
            )


class Evaluation(Callback):
    """Runs the evaluators in Composer's loop, which by itself knows only the model's `eval_forward` and metrics."""

    def __init__(self, job: Job, evaluators: dict[str, Evaluator], task: Task) -> None:
        self.job, self.evaluators, self.task = job, evaluators, task

    def for_composer(self, microbatch: int, kept_step: int | None, ranks: Ranks) -> list[composer.Evaluator]:
        job, specs = self.job, []

        def is_due(every: Every, state: State, event: Event) -> bool:
            is_last = state.timestamp >= state.max_duration
            return event == Event.BATCH_END and (is_last or every.is_due(state.timestamp.batch.value))

        rows = job.recipe.device_eval_batch_size or microbatch
        for label, evaluator in self.evaluators.items():
            every = Every(evaluator.interval or job.recipe.eval_interval, job.clock, also=kept_step)
            options = {"eval_interval": partial(is_due, every), "device_eval_microbatch_size": rows}
            evaluator.ranks = ranks
            batches = evaluator.batches(self.task, rows, job.data_parallel)
            counts = ranks.each(batches.__len__)
            if len(set(counts)) > 1 or not counts[0]:  # Composer would stop at the fewest
                raise InputError(f"The ranks have {counts} batches of '{label}'. Give all the same number, above zero.")
            spec = data_spec(batches) if isinstance(batches, BatchLoader) else _unsplit(batches)
            specs.append(composer.Evaluator(label=label, dataloader=spec, **options))
        return specs

    def before_load(self, state: State, logger: Logger) -> None:
        for label, evaluator in self.evaluators.items():
            state.eval_metrics[label] = metrics = evaluator.metrics(self.task)
            if metrics.keys() != evaluator.directions.keys():
                raise InputError(
                    f"'{label}' has the metrics {sorted(metrics)}, and directions for {sorted(evaluator.directions)}. "
                    "Make `directions` name each metric, in the task or the evaluator."
                )

    def eval_before_all(self, state: State, logger: Logger) -> None:
        """Reset every metric, so that no callback takes an earlier step's score for this one's."""
        for label in self.evaluators:
            for metric in state.eval_metrics[label].values():
                metric.reset()

    def fit_end(self, state: State, logger: Logger) -> None:
        scored = {label: all(m.update_called for m in state.eval_metrics[label].values()) for label in self.evaluators}
        if any(scored.values()) and (behind := [label for label, is_scored in scored.items() if not is_scored]):
            log.warning(
                f"The run stopped between two evaluations of {', '.join(behind)}, so those scores are not of its "
                "last step. `composer-lm eval` gives them."
            )

    def eval_start(self, state: State, logger: Logger) -> None:
        self.task.eval_forward = partial(self.evaluators[state.dataloader_label].score, self.task)

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        self.task.reshard()  # before any averaged weights are swapped out again

    def eval_end(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        del self.task.eval_forward
        log_tables(logger, label, self.evaluators[label].tables(self.task, state.eval_metrics[label]))


def _unsplit(batches: Any) -> DataSpec:
    """Batches of any form, which Composer neither splits nor counts."""
    uncounted = dict.fromkeys(("get_num_samples_in_batch", "get_num_tokens_in_batch"), lambda _: 0)
    return DataSpec(batches, split_batch=lambda batch, _: [batch], **uncounted)


def log_tables(logger: Logger, label: str, tables: Tables) -> None:
    for name, (columns, rows) in tables.items():
        logger.log_table(columns, rows, f"{label}/{name}")


def score_test_split(
    job: Job,
    state: State,
    logger: Logger,
    checkpoint: Checkpoint | None,
    after_batch: Callable[[], None],
    wait: Callable[[Callable[[], bool]], None] | None = None,
) -> None:
    """Use the checkpoint's weights, or else the last ones. That changes the model, so no save may follow."""
    assert job.test
    model = unwrapped(state.model)
    if checkpoint:
        load_weights(model, checkpoint.path)
    else:
        adopt_averages(state)

    def batches(loader: BatchLoader) -> Iterator[Batch]:
        loader.wait = wait
        for batch in loader:
            yield batch
            after_batch()

    device, rows = state.device.name, job.recipe.device_eval_batch_size or state.device_train_microbatch_size
    with closing(_loader(job, *job.test, device, -1, rows)) as loader, precision_context(state.precision, device):
        scores, tables = score_batches(model, batches(loader), torch_device(device))
    label = job.test[0].prefix
    logger.log_metrics({f"{label}/{name}": value for name, value in scores.items()})
    log_tables(logger, label, tables)


def _loader(job: Job, loader: EvalLoader, data: Mixture, device: str, batches: int, rank_rows: int) -> BatchLoader:
    """The limits on batches become limits on rows, so that the same rows are scored if the batches have to shrink."""
    rows = rank_rows * job.data_parallel.size
    limits = [loader.max_rows, (job.trial_batches or 0) * rows, max(batches, 0) * rows]
    return batch_loader(job, loader, data, rows, device, max_rows=min(filter(None, limits), default=None))
