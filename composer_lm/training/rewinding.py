"""Taking a run back to before a spike.

The batches that are skipped depend on the spike's step alone, and not on the checkpoint from which the run gets back
there. So a run that is killed at any point meets the same spike again, or has the skip in its checkpoint already.
"""

import copy
import logging
from dataclasses import dataclass, replace

from composer import Trainer

from composer_lm.algorithms.averaging import drop_unused_averages
from composer_lm.callbacks.divergence import Diverged, WeightsNotFinite
from composer_lm.callbacks.rewind import Rewind
from composer_lm.checkpoints.record import Record
from composer_lm.checkpoints.store import Checkpoint, step_of
from composer_lm.loggers.recorder import Recorder
from composer_lm.training.out_of_memory import ShrinkingMicrobatch
from composer_lm.training.saving import Checkpointer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rewinder:
    options: Rewind
    trainer: Trainer
    recorder: Recorder
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        checkpoints = self.checkpointer.checkpoints
        checkpoints.retention = replace(checkpoints.retention, rewind_steps=self.options.back)
        self.checkpointer.saves_next_step = not checkpoints.newest  # so that there is one to go back to
        self.options.new_data_after = {mix.after_step for mix in self.checkpointer.order.order.mixes}

    def go_back(self, spike: Diverged) -> Record:
        """Restore a checkpoint, from which `Trainer.fit` continues, or else raise. All ranks call this together."""
        checkpoints, run_order, state = self.checkpointer.checkpoints, self.checkpointer.order, self.trainer.state
        earlier = run_order.order.rewinds
        checkpoints.wait_and_forget(WeightsNotFinite)
        names = [name for name in checkpoints.complete() if step_of(name) < spike.step]
        if not names:
            raise spike
        if len(earlier) >= self.options.max_rewinds:
            fix = "Lower optimizer.lr, or look at the data with `composer-lm batch`, or raise max_rewinds."
            raise Diverged(spike.what, spike.step, f"It has been rewound {len(earlier)} times already. {fix}") from None
        first = max(spike.step - self.options.back, step_of(names[0]), min(self._earliest_step(), spike.step - 1)) + 1
        last = first + self.options.skip - 1
        checkpoint = checkpoints.newest_good([name for name in names if step_of(name) < first])
        log.warning(
            f"{spike.what} at step {spike.step}. Going back to step {checkpoint.record.step}, to pass over the "
            f"batches of steps {first} to {last} (rewind {len(earlier) + 1} of {self.options.max_rewinds})."
        )
        checkpoints.discard_after(checkpoint.record.name)
        run_order.order = state.train_dataloader.order = run_order.order.skipping(first, last, spike.step)
        self.checkpointer.saves_next_step = True  # so that the rewind need not be done again after a kill
        self._restore(checkpoint)
        return checkpoint.record

    def _earliest_step(self) -> int:
        """The limit of a rewind: retention keeps nothing before the last one, and `resume_from` would act again."""
        resumed, rewinds = self.checkpointer.job.recipe.resume_from or "", self.checkpointer.order.order.rewinds
        return max(int(resumed) if resumed.isdigit() else 0, rewinds[-1].first - 1 if rewinds else 0)

    def _restore(self, checkpoint: Checkpoint) -> None:
        checkpoints, state = self.checkpointer.checkpoints, self.trainer.state
        resumes = self.recorder.summary["resumed_from"]
        unaffected = [*map(type, self.recorder.listeners), ShrinkingMicrobatch]
        for part, initial in self.options.initial_states:  # the checkpoint may be from before the recipe had them
            if not isinstance(part, tuple(unaffected)):
                part.load_state_dict(copy.deepcopy(initial))
        state.model.zero_grad()
        state.set_dataloader(state.train_dataloader, "train")  # the spike may have shown in an evaluation
        checkpoints.restore(state, self.trainer.logger, checkpoint, forget=[kind.__qualname__ for kind in unaffected])
        drop_unused_averages(state)
        checkpoints.ranks.each(lambda: self.checkpointer.restore_history(checkpoint))
        entries = self.checkpointer.order.summary() | {"resumed_from": resumes, "checkpoint": checkpoint.record.name}
        self.recorder.rewound(state, **entries)
        checkpoints.clear_scratch()
