"""Text that the model writes as it trains."""

from itertools import takewhile
from typing import Annotated, Any

import torch
from composer import Callback, Logger, State
from pydantic import Field, NonNegativeFloat, PositiveInt

from composer_lm.compat import precision_context
from composer_lm.distributed.wrappers import unwrapped
from composer_lm.models.generation import encode_prompt, sample
from composer_lm.recipe.durations import Period
from data_tools.tokenizing.templates import stop_ids


class Samples(Callback):
    """Continue some prompts with the live weights, and log the table `samples`.

    Args:
        prompts: the texts to continue. An empty one begins a new document.
        interval: the time between two tables. There is always one at `max_duration`.
        max_new_tokens: the length of each sample.
        temperature: 0 always takes the likeliest token.
        top_k: draw from this many of the likeliest tokens.
        top_p: draw from the likeliest tokens that hold this much probability.
    """

    def __init__(
        self,
        prompts: Annotated[tuple[str, ...], Field(min_length=1)] = ("",),
        interval: Period | None = None,
        max_new_tokens: PositiveInt = 100,
        temperature: NonNegativeFloat = 0.8,
        top_k: PositiveInt | None = None,
        top_p: Annotated[float, Field(gt=0, le=1)] | None = None,
    ) -> None:
        self.prompts = prompts
        self.interval = interval
        self.max_new_tokens = max_new_tokens
        self.options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}

    def fit_start(self, state: State, logger: Logger) -> None:
        self.model = unwrapped(state.model)
        self.prompt_ids = [encode_prompt(self.model.tokenizer, prompt) for prompt in self.prompts]
        self.stops = stop_ids(self.model.tokenizer)

    def batch_end(self, state: State, logger: Logger) -> None:
        is_due = self.interval and state.timestamp.batch.value % self.interval == 0
        if is_due or state.timestamp >= state.max_duration:
            with precision_context(state.precision, state.device.name), torch.compiler.set_stance("force_eager"):
                texts = [self._continuation(ids, seed) for seed, ids in enumerate(self.prompt_ids)]
            self.model.reshard()
            logger.log_table(["prompt", "text"], list(map(list, zip(self.prompts, texts, strict=True))), "samples")

    def _continuation(self, prompt: list[int], seed: int) -> str:
        # Under FSDP the ranks must make equally many passes, so none stops at its EOS.
        tokens = list(sample(self.model.network, prompt, max_new_tokens=self.max_new_tokens, seed=seed, **self.options))
        tokenizer = self.model.tokenizer
        kept = takewhile(lambda token: token not in self.stops, tokens)
        return tokenizer.decode([*prompt, *kept])[len(tokenizer.decode(prompt)) :]
