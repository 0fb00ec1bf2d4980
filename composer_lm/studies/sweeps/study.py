"""What a sweep remembers, in Optuna: which trial comes next, which to prune, and how each ended."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from composer_lm.recipe.changes import changes, with_defaults
from composer_lm.recipe.loading import merged_recipe
from composer_lm.studies.sharing import PER_MACHINE_KEYS, locked, open_storage
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.space import Settings
from data_tools.common.errors import InputError, import_extra
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

if TYPE_CHECKING:
    from optuna import Trial

_STATUSES = {"COMPLETE": "finished", "PRUNED": "pruned", "RUNNING": "running", "FAIL": "failed"}  # in rank order
_RANDOM_STARTS = 5


@dataclass(frozen=True)
class Result:
    number: int
    status: str
    value: float | None
    settings: Settings
    curve: list[float]
    cause: str | None  # of a failure
    values: list[float] = field(default_factory=list)  # under each seed that its settings have finished with


class Study:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, file = sweep, sweep.file
        self.optuna = optuna = import_extra("optuna", "sweep", "A sweep")
        Store(str(sweep.folder)).check_writable()
        pruner = optuna.pruners.NopPruner()
        if band := file.early_terminate:  # W&B's Hyperband is one bracket of successive halving
            pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=band.first_rung, reduction_factor=band.eta)
        self.storage = open_storage(
            optuna, file.storage or f"sqlite:///{sweep.folder.absolute()}/study.db", sweep.place
        )
        self.study = optuna.create_study(
            storage=self.storage, study_name=file.name, direction=file.metric.goal, pruner=pruner, load_if_exists=True
        )
        self._refuse_changes()

    def trials(self) -> Iterator[tuple["Trial", Settings]]:
        """The trials to run: interrupted ones, then new ones. Each is locked until the next is asked for."""
        for earlier in self.study.trials:
            if self._may_be_abandoned(earlier):
                yield from self._claimed(earlier.number)
        while len(self.study.get_trials(deepcopy=False)) < self.sweep.size and not self._has_reached_target():
            yield from self._claimed(self.study.ask().number)

    def report(self, trial: "Trial", iteration: int, value: float, may_prune: bool) -> bool:
        """Record a trial's n-th value, counted from 1. True if that has pruned the trial."""
        if iteration <= trial.user_attrs.get("iterations", 0):  # a resumed run goes over these again
            return False
        trial.report(value, iteration)
        trial.set_user_attr("iterations", iteration)
        band = self.sweep.file.early_terminate
        if not (may_prune and band) or (band.max_iter and iteration >= band.max_iter) or not trial.should_prune():
            return False
        self.study.tell(trial, state=self.optuna.trial.TrialState.PRUNED)
        return True

    def finish(self, trial: "Trial", value: float, by_seed: Sequence[float] = ()) -> None:
        trial.set_user_attr("values", list(by_seed))
        self.study.tell(trial, value)

    def fail(self, trial: "Trial", cause: str) -> None:
        trial.set_user_attr("cause", without_secrets(cause))
        self.study.tell(trial, state=self.optuna.trial.TrialState.FAIL)

    def ranking(self) -> list[Result]:
        """The trials, best first. Pruned ones follow all that finished, as their values are from earlier steps."""
        objective, order, results = self.sweep.file.metric, list(_STATUSES.values()), []
        for trial in (trial for trial in self.study.trials if "settings" in trial.user_attrs):
            status, notes = _STATUSES[trial.state.name], trial.user_attrs
            curve = [value for _, value in sorted(trial.intermediate_values.items())]
            value = {"finished": trial.value, "failed": None}.get(status, objective.of(curve))
            values = (notes.get("values") or [value]) if status == "finished" else []
            results.append(Result(trial.number, status, value, notes["settings"], curve, notes.get("cause"), values))

        def rank(result: Result) -> tuple[float, ...]:
            mean = statistics.fmean(result.values or [result.value or 0])
            sign = objective.sign
            return order.index(result.status), result.value is None, sign * mean, sign * (result.value or 0)

        return sorted(_pooled_over_seeds(results), key=rank)

    def _may_be_abandoned(self, trial: Any) -> bool:
        """Whether this machine may resume a trial: it has the folder, or no machine has begun it for a minute."""
        if trial.state.is_finished():
            return False
        if self.sweep.trial_folder(trial.number).exists() or not self.sweep.file.storage:
            return True
        return "settings" not in trial.user_attrs and datetime.now() - trial.datetime_start > timedelta(minutes=1)

    def _claimed(self, number: int) -> Iterator[tuple["Trial", Settings]]:
        if number >= self.sweep.size:  # two machines asked for the last trial at once
            return
        with locked(self.sweep.trial_folder(number) / ".sweep-lock") as is_ours:
            study_id = self.storage.get_study_id_from_name(self.study.study_name)
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, number)
            if not is_ours or self.storage.get_trial(trial_id).state.is_finished():
                return
            self.study.sampler = self._sampler(number)
            trial = self.optuna.Trial(self.study, trial_id)
            if "settings" not in trial.user_attrs:
                grid = self.sweep.grid
                trial.set_user_attr("settings", grid[number] if grid else self.sweep.space.suggest(trial))
            yield trial, trial.user_attrs["settings"]

    def _sampler(self, number: int) -> Any:
        """The sampler, seeded by the trial, or a sweep that is started again would draw its first points again."""
        seed, samplers = (self.sweep.file.seed * 1_000_003 + number) % 2**32, self.optuna.samplers
        if self.sweep.file.method == "bayes":
            return samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_STARTS)
        return samplers.RandomSampler(seed)

    def _has_reached_target(self) -> bool:
        objective = self.sweep.file.metric
        if (target := objective.target) is None:
            return False
        values = (trial.value for trial in self.study.trials if trial.state.name == "COMPLETE")
        return any(objective.sign * (value - target) <= 0 for value in values)

    def _refuse_secrets(self) -> None:
        """Refuse a secret among the parameters. A trial's settings are stored in full, since it resumes with them."""
        for key, parameter in self.sweep.space.parameters.items():
            written = [value for value in parameter.extremes if isinstance(value, str | dict | list)]
            for setting in ({key.rpartition(".")[2]: value} for value in written if "${" not in str(value)):
                if without_secrets(setting) != setting:
                    raise self.sweep.space.places[key].error(
                        "this holds a secret, which the study would store. Write ${oc.env:NAME} in its place."
                    )

    def _refuse_changes(self) -> None:
        sweep = self.sweep
        merged = merged_recipe(sweep.recipe, sweep.overrides)
        recipe = {key: part for key, part in merged.items() if key not in PER_MACHINE_KEYS}
        terms = sweep.file.model_dump(include={"method", "early_terminate", "metric"})
        terms |= {"seeds": sweep.file.seeds} if sweep.file.seeds else {}
        del terms["metric"]["target"]
        terms |= {"parameters": sweep.file.parameters, "order of parameters": list(sweep.space.parameters)}
        terms = json.loads(json.dumps(terms | {"recipe": recipe, "recipe.variables": recipe.get("variables")}))
        if "terms" not in self.study.user_attrs:
            if used := next(sweep.folder.glob("trial-*"), None):
                raise InputError(f"{used} is from a study that is gone. Remove it, or give the sweep another `name`.")
            self._refuse_secrets()
            self.study.set_user_attr("terms", without_secrets(terms))
        sections = {"metric": sweep.file.metric, "early_terminate": sweep.file.early_terminate}
        for change in changes(with_defaults(self.study.user_attrs["terms"], sections), terms):
            raise InputError(
                f"The sweep '{sweep.file.name}' began under other terms ({change}), so its trials would not compare "
                f"fairly. Undo that, or give it another `name` and a folder other than {sweep.folder}."
            )


def _pooled_over_seeds(results: list[Result]) -> list[Result]:
    """Where `seed` is a parameter, trials that differ in nothing else count by their mean, and not by their luck."""
    keys = [json.dumps(without_seed(result.settings), sort_keys=True) for result in results]
    by_seed: dict[str, dict[int, float]] = defaultdict(dict)
    for key, result in zip(keys, results, strict=True):
        if "seed" in result.settings and result.values:
            by_seed[key][result.settings["seed"]] = result.values[0]
    return [
        replace(result, values=list(by_seed[key].values())) if result.values and by_seed[key] else result
        for key, result in zip(keys, results, strict=True)
    ]


def without_seed(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != "seed"}
