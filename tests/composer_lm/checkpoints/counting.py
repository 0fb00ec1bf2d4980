"""A callback, brought in through `code_paths`, whose state and buffer change within a step. It can also ask to stop."""

import os
import signal

import torch
from composer import Callback

from composer_lm import registry
from composer_lm.distributed.wrappers import unwrapped


@registry.callbacks.register("counting")
class Counting(Callback):
    def __init__(self, last_rank_stops_after: int = -1):
        self.stop_step, self.events, self.passes = last_rank_stops_after, {}, torch.zeros(())

    def init(self, state, logger):
        state.model.register_buffer("passes", torch.zeros(()))

    def run_event(self, event, state, logger):
        super().run_event(event, state, logger)
        if event.value in ("epoch_start", "epoch_end", "batch_start"):
            self.events[event.value] = self.events.get(event.value, 0) + 1

    def after_forward(self, state, logger):
        self.passes += 1
        unwrapped(state.model).passes += 1
        is_last_rank = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if is_last_rank and state.timestamp.batch.value == self.stop_step:
            os.kill(os.getpid(), signal.SIGTERM)

    def batch_end(self, state, logger):
        logger.log_metrics({**self.events, "passes": self.passes.item()})

    def state_dict(self):
        return {"events": self.events, "passes": self.passes}

    def load_state_dict(self, state):
        self.events, self.passes = state["events"], state["passes"]
