"""Leaving the training loop soon after a request to stop: between steps or microbatches, or while data is late."""

import copy
import logging
import time
from collections.abc import Callable
from functools import partial

from composer import Callback, Logger, State

from composer_lm import compat
from composer_lm.checkpoints.snapshot import tensors_in
from composer_lm.data.loader import BatchLoader
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.signals import StopRequest

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """Raised on every rank at the same point, where the state is fit to be saved."""

    def __init__(self, during_eval: bool) -> None:
        self.during_eval = during_eval


class Preemption(Callback):
    """Raises `Interrupted` on all ranks once any of them has had a stop signal, or has passed the `deadline`."""

    def __init__(self, deadline: float, ranks: Ranks) -> None:
        self.request = StopRequest()
        self.deadline = deadline
        self.ranks = ranks
        self.flush_log: Callable[[State], None] = lambda state: None  # Composer calls the loggers only after us
        self._step_start: _StepStart | None = None  # while the step can be abandoned
        self._passes_begun = 0

    def fit_start(self, state: State, logger: Logger) -> None:
        if isinstance(state.train_dataloader, BatchLoader):
            state.train_dataloader.wait = partial(self.wait_for_batch, during_eval=False)
        self._note_step_start(state)

    def eval_start(self, state: State, logger: Logger) -> None:
        if isinstance(state.dataloader, BatchLoader):
            state.dataloader.wait = partial(self.wait_for_batch, during_eval=True)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._passes_begun = 0

    def before_forward(self, state: State, logger: Logger) -> None:
        self.before_pass(self._passes_begun)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._step_start = None

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if state.timestamp < state.max_duration:
            self.leave_if_asked(during_eval=False)
            self.flush_log(state)
            self._note_step_start(state)

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self.leave_if_asked(during_eval=True)

    def leave_if_asked(self, during_eval: bool) -> None:
        if self.ranks.any(self._is_asked)[0]:
            raise Interrupted(during_eval)

    def before_pass(self, number: int) -> None:
        """The ranks vote before each microbatch but the first. `max_wall_time` leaves time to finish the step."""
        if number == self._passes_begun:
            self._passes_begun += 1
            if number and self._step_start and self.ranks.any(self.request.is_made)[0]:
                self._abandon_step()

    def wait_for_batch(self, arrives_soon: Callable[[], bool], during_eval: bool) -> None:
        """All ranks wait here until each has its batch. In a forward pass, they could not hear of a request."""
        while True:
            is_late, is_asked = self.ranks.any(not arrives_soon(), self._is_asked)
            if not is_late:
                return
            if is_asked and during_eval:
                raise Interrupted(during_eval)
            if is_asked and self._step_start:
                self._abandon_step()

    @property
    def _is_asked(self) -> bool:
        return self.request.is_made or time.monotonic() > self.deadline

    def _note_step_start(self, state: State) -> None:
        loader = state.train_dataloader
        is_worthwhile = isinstance(loader, BatchLoader) and (
            loader.may_be_late or state.device_train_microbatch_size < loader.batch_size
        )
        self._step_start = _StepStart(state) if is_worthwhile else None

    def _abandon_step(self) -> None:
        start, self._step_start = self._step_start, None
        assert start
        step = start.timestamp.batch.value + 1
        if self.ranks.any(start.have_weights_changed())[0]:
            log.info(f"A component has changed the weights in step {step}, so it is finished before the run stops.")
            return
        log.info(f"Abandoning step {step}, which a resume will repeat.")
        start.restore()
        raise Interrupted(during_eval=False)


class _StepStart:
    """All that a checkpoint holds and that can change in a step before the optimizer acts."""

    def __init__(self, state: State) -> None:
        self.state, self.timestamp = state, state.timestamp
        self.weights = [(weight, compat.changes_to(weight)) for weight in state.model.parameters()]
        self.buffers = [(*place, getattr(*place).clone()) for place in compat.saved_buffers(state.model)]
        self.parts = [*state.callbacks, *state.algorithms]
        saved = [part.state_dict() for part in self.parts]
        self.saved = copy.deepcopy(saved, {id(tensor): tensor.detach().clone() for tensor in tensors_in(saved)})

    def have_weights_changed(self) -> bool:
        return any(compat.changes_to(weight) != changes for weight, changes in self.weights)

    def restore(self) -> None:
        self.state.timestamp, self.state.outputs, self.state.loss = self.timestamp, None, None
        compat.abandon_pass(self.state.model)
        self.state.model.zero_grad()
        for module, name, buffer in self.buffers:
            setattr(module, name, buffer)
        for part, saved in zip(self.parts, self.saved, strict=True):
            if saved or part.state_dict():
                part.load_state_dict(saved)
