"""The learning rate: our schedules, the checks of any schedule, and the callback that follows one."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any

from composer import Callback, Logger, State, Time, Timestamp
from pydantic import Field
from torch.optim import Optimizer

from composer_lm.recipe.components import Component
from composer_lm.recipe.durations import Clock, Steps
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_NOTABLE_DROP = 1.5

Factor = Annotated[float, Field(ge=0, le=1)]
Scheduler = Callable[[Any], float]  # Composer's protocol: a state in, a factor on the peak learning rate out


class Annealed:
    """A learning rate that settles at a constant, and decays at the run's end. The step before the decay is kept."""

    def __init__(
        self, total_steps: int, warmup: int, cooldown: int, anneal: int, constant: float, floor: float
    ) -> None:
        if warmup + cooldown + anneal > total_steps:
            raise ValueError(
                f"its stages take {warmup + cooldown + anneal} steps, and the run has {total_steps}. "
                "Shorten them, or raise max_duration."
            )
        if floor > constant:
            raise ValueError(f"the floor (alpha_f: {floor}) is above the constant stage ({constant}). Lower it.")
        self.warmup, self.settled, self.anneal_from = warmup, warmup + cooldown, total_steps - anneal
        self.anneal, self.constant, self.floor = anneal, constant, floor

    def __call__(self, state: Any) -> float:
        step = state.timestamp.batch.value
        if step > self.anneal_from:
            return self.annealed((step - self.anneal_from) / self.anneal)
        if step > self.settled:
            return self.constant
        if step <= self.warmup:
            return step / self.warmup
        cosine = math.cos(math.pi * (step - self.warmup) / (self.settled - self.warmup))
        return self.constant + (1 - self.constant) * (1 + cosine) / 2

    def annealed(self, progress: float) -> float:
        raise NotImplementedError


class Infinite(Annealed):
    """Warm-up, a cosine down to a constant, and at the end an exponential decay (Ibrahim et al. 2024).

    Args:
        t_warmup: the length of the warm-up.
        t_cooldown: the length of the cosine.
        t_anneal: the length of the decay.
        alpha_constant: the constant, as a share of the peak learning rate.
        alpha_f: the last learning rate, as a share of the peak; above zero.
    """

    def __init__(
        self,
        total_steps: int,
        t_warmup: Steps,
        t_cooldown: Steps,
        t_anneal: Steps,
        alpha_constant: Annotated[float, Field(gt=0, le=1)] = 0.55,
        alpha_f: Annotated[float, Field(gt=0, le=1)] = 0.05,
    ) -> None:
        super().__init__(total_steps, t_warmup, t_cooldown, t_anneal, alpha_constant, alpha_f)

    def annealed(self, progress: float) -> float:
        return self.constant * (self.floor / self.constant) ** progress


class WarmupStableDecay(Annealed):
    """Warm-up, the peak learning rate, and at the end a linear decay.

    Args:
        t_warmup: the length of the warm-up.
        t_anneal: the length of the decay.
        alpha_f: the last learning rate, as a share of the peak.
    """

    def __init__(self, total_steps: int, t_warmup: Steps, t_anneal: Steps, alpha_f: Factor = 0.0) -> None:
        super().__init__(total_steps, t_warmup, 0, t_anneal, 1.0, alpha_f)

    def annealed(self, progress: float) -> float:
        return 1 + (self.floor - 1) * progress


class InverseSquareRoot:
    """Warm-up, a decay with the inverse square root of time, and a linear cooldown, as in LLM Foundry.

    Args:
        t_warmup: the length of the warm-up.
        t_scale: the decay's time scale. The factor is 1 / sqrt(1 + the time since the warm-up / `t_scale`).
        t_cooldown: the length of the cooldown.
        t_max: when the cooldown ends. Default: with the run.
        alpha_f_decay: what the decay tends to, as a share of the peak learning rate.
        alpha_f_cooldown: the last learning rate, as a share of the peak.
    """

    def __init__(
        self,
        total_steps: int,
        t_warmup: Steps,
        t_scale: Steps,
        t_cooldown: Steps,
        t_max: Steps | None = None,
        alpha_f_decay: Factor = 0.0,
        alpha_f_cooldown: Factor = 0.0,
    ) -> None:
        if not t_scale:
            raise ValueError("t_scale is zero. Make it longer.")
        if alpha_f_cooldown > alpha_f_decay:
            raise ValueError("alpha_f_cooldown is above alpha_f_decay, so the cooldown could rise. Lower it.")
        self.warmup, self.scale, self.cooldown = t_warmup, t_scale, t_cooldown
        self.cooldown_from = max(t_warmup, (t_max or total_steps) - t_cooldown)
        self.limit, self.floor = alpha_f_decay, alpha_f_cooldown

    def __call__(self, state: Any) -> float:
        step = state.timestamp.batch.value
        if step < self.warmup:
            return step / self.warmup
        falling = min(step, self.cooldown_from) - self.warmup
        factor = self.limit + (1 - self.limit) / math.sqrt(1 + falling / self.scale)
        cooled = min(1, max(0, step - self.cooldown_from) / self.cooldown) if self.cooldown else 0
        return factor + cooled * (self.floor - factor)


def build_schedule(component: Component, clock: Clock, may_end_in_warmup: bool = False) -> Any:
    """Build a schedule, and refuse the contradictory options that Composer's own would accept."""
    component = replace(component, options=component.options | placed_durations(component, clock))
    options, place = component.arguments(clock, total_steps=clock.total_steps), component.place
    given = [key for key in ("t_warmup", "t_max", "t_0") if options.get(key) is not None]
    steps = {key: Time.from_input(options[key], "ba").value for key in given}
    for key in ("t_max", "t_0"):
        if steps.get(key) == 0:
            raise (place / key).error("this duration is zero. Make it longer.")
    end = min(clock.total_steps, steps.get("t_max", math.inf))
    if steps.get("t_warmup", 0) > end:
        fault = f"a warm-up of {steps['t_warmup']} steps goes past the end, at step {end}"
        if not may_end_in_warmup or end < clock.total_steps:
            raise (place / "t_warmup").error(f"{fault}. Shorten it, as in 0.05dur.")
        log.warning(f"{(place / 't_warmup').key}: {fault}, so the learning rate never reaches its peak.")
    peak = math.inf if component.name == "linear" else options.get("alpha_i", 1.0)  # `linear` may rise
    if not 0 <= options.get("alpha_f", 0) <= peak:
        raise (place / "alpha_f").error("this is a share of the peak learning rate. Set it between zero and the peak.")
    if options.get("t_mult", 1) < 1:
        raise (place / "t_mult").error("the cycles would shrink to nothing. Set it to 1 or more.")
    return component.build(clock, total_steps=clock.total_steps)


def placed_durations(component: Component, clock: Clock) -> dict[str, str]:
    """In steps, the stages that do not begin with the run. If the batch size changes, it matters where they lie."""
    written, steps = {"decay_period": "1ep"} if component.name == "exponential" else {}, {}
    written |= component.options
    if not (component.is_built_in and clock.batch_changes):
        return {}
    component.arguments(clock, total_steps=clock.total_steps)  # refuses what is no duration
    if "t_anneal" in written:
        steps["t_anneal"] = clock.steps_until(clock.total_steps, written["t_anneal"])
    if component.name == "infinite":
        steps["t_cooldown"] = clock.steps_after(clock.steps(written["t_warmup"]), written["t_cooldown"])
    elif "t_cooldown" in written:
        steps["t_cooldown"] = clock.steps_until(clock.steps(written.get("t_max") or "1dur"), written["t_cooldown"])
    for key in written.keys() & {"t_0", "step_size", "t_scale", "decay_period"}:
        with (component.place / key).blamed_for(ValueError):
            steps[key] = clock.period(written[key])
    return {key: f"{count}ba" for key, count in steps.items()}


def rate_factor(scheduler: Scheduler, step: int, clock: Clock) -> float:
    """The factor on the peak learning rate for `step`, counted from 1."""
    # Composer's schedulers refuse to end before the run does. If it seems to end with them, they stay flat afterwards.
    end = min(clock.total_steps, Time.from_input(getattr(scheduler, "t_max", f"{clock.total_steps}ba")).value)
    tokens = clock.tokens(step)
    now = Timestamp(batch=step, epoch=int(clock.epochs(step)), sample=tokens // clock.seq_len, token=tokens)
    epoch = Time.from_batch(clock.steps_per_epoch)
    return scheduler(SimpleNamespace(timestamp=now, max_duration=Time.from_batch(end), dataloader_len=epoch))


class LearningRate(Callback):
    """Sets the learning rate before each step.

    Composer's own stepping lags the schedule by two steps, and on resume it ignores a changed learning rate.
    """

    def __init__(
        self, optimizer: Optimizer, scheduler: Scheduler, clock: Clock, scales: Sequence[tuple[int, float]] = ()
    ) -> None:
        """Each of `scales` is a step, and a further factor on the learning rate after it."""
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.scheduler = scheduler
        self.clock = clock
        self.scales = scales
        self.factor = 0.0  # on the peak, at the latest step
        self.earlier: dict[str, Any] = {}

    def batch_start(self, state: State, logger: Logger) -> None:
        self.factor = self._factor_at(state.timestamp.batch.value + 1)
        groups = state.optimizers[0].param_groups
        for group, peak in zip(groups, self.peaks, strict=True):
            group["lr"] = peak if group.get("fixed_lr") else peak * self.factor
        logger.log_metrics({"lr": groups[0]["lr"]})

    def after_load(self, state: State, logger: Logger) -> None:
        step = state.timestamp.batch.value
        if isinstance(self.scheduler, Annealed) and "settled" in self.earlier:
            self._keep_stages(self.scheduler, step)
        if 0 < step < self.clock.total_steps:
            self._warn_of_a_drop(step)

    def _factor_at(self, step: int) -> float:
        scale = next((scale for after, scale in reversed(self.scales) if step > after), 1.0)
        return scale * rate_factor(self.scheduler, step, self.clock)

    def _warn_of_a_drop(self, step: int) -> None:
        anneal_from, factor = getattr(self.scheduler, "anneal_from", step), self._factor_at(step)
        if anneal_from < min(step, self.earlier.get("anneal_from", step)):
            left = self.clock.total_steps - step
            log.warning(
                f"The annealing would have begun after step {anneal_from}, and the run continues from step {step}. So "
                f"the learning rate drops to {factor:.2g} of its peak in one step. To anneal from here, set "
                f"scheduler.t_anneal={left}ba, or raise max_duration."
            )
        elif factor < self.factor / _NOTABLE_DROP:
            log.warning(
                f"Under this recipe the learning rate drops from {self.factor:.2g} to {factor:.2g} of its peak in "
                f"one step. To anneal from step {step}, use warmup_stable_decay with the steps left as t_anneal."
            )

    def _keep_stages(self, schedule: Annealed, step: int) -> None:
        """Under a longer duration, stages that are given as fractions must not stretch over steps that are done."""
        if step > self.earlier["anneal_from"] and schedule.anneal_from > self.earlier["anneal_from"]:
            kept = self.earlier["anneal_from"]
            raise InputError(
                f"This run began to anneal after step {kept}, so a longer one continues from there. Add "
                f"resume_from={kept}, which removes the later checkpoints, or keep them and start another run with "
                f"run_name=NEW load_path=THIS_RUN load_which={kept}."
            )
        if self.earlier["settled"] <= step and self.earlier["settled"] < schedule.settled:
            log.info(f"The learning rate settled at step {self.earlier['settled']}, and stays so until it anneals.")
            schedule.settled = self.earlier["settled"]

    def state_dict(self) -> dict[str, Any]:
        stages = ("settled", "anneal_from") if isinstance(self.scheduler, Annealed) else ()
        return {name: getattr(self.scheduler, name) for name in stages} | {"factor": self.factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.earlier, self.factor = state, state.get("factor", 0.0)
