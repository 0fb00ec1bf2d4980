"""Group relative policy optimisation (Shao et al. 2024), with one update from each batch of samples."""

import logging
import math
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.problems import NumberedRows, Problem, problems_in
from composer_lm.data.shards import Shards
from composer_lm.models.generation.batched import Completion, Generator, Request
from composer_lm.models.generation.prompts import ending_ids
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.generation.text import Decoder
from composer_lm.models.network import IGNORE, Network
from composer_lm.recipe.metric_names import Mode
from composer_lm.tasks.metrics import Ratio
from composer_lm.tasks.post_training import PostTraining
from composer_lm.tasks.rewards import Rewards, exact_match, reward_of
from composer_lm.tasks.starting_weights import StartingWeights
from composer_lm.tasks.task import Run, Tables
from data_tools.common.errors import InputError
from data_tools.output.manifest import Manifest
from data_tools.tokenizing.special_tokens import bos_id

log = logging.getLogger(__name__)

_COLUMNS = ["prompt", "completion", "answer", "reward"]
_SHOWN = 8  # completions in a table
_TABLES = 10  # in a run
_PATIENCE = 20  # steps without a signal, before a warning


class _Sample(NamedTuple):
    prompt: list[int]
    completion: Completion
    texts: tuple[str, str, str]  # the prompt, the completion and the answer
    rewards: dict[str, float]
    reward: float  # their weighted sum


class GRPO(PostTraining):
    """Sample several answers to each prompt, and make those likelier that get a higher reward than the others.

    Args:
        rewards: their names, or a mapping from each name to its weight. The rewards are summed.
        num_generations: the samples of each prompt.
        max_new_tokens: the longest completion. One that is cut off is rewarded as it stands.
        kl_weight: the weight of the KL divergence from the starting model, as an auxiliary term.
    """

    directions: ClassVar[dict[str, Mode]] = {"reward": "max", "exact_match": "max"}

    def __init__(
        self,
        network: Network,
        tokenizer: Any,
        rewards: Rewards = ("exact_match",),
        num_generations: Annotated[int, Field(ge=2, le=1024)] = 8,
        max_new_tokens: PositiveInt = 64,
        kl_weight: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(network, tokenizer)
        self.rewards = rewards if isinstance(rewards, dict) else dict.fromkeys(rewards, 1.0)
        self.num_generations, self.max_new_tokens, self.kl_weight = num_generations, max_new_tokens, kl_weight
        self.decoder, self.bos = Decoder(tokenizer, ending_ids(network, tokenizer)), bos_id(tokenizer)
        self.start: StartingWeights | None = None
        self.evaluated: list[_Sample] = []
        self.steps_without_signal = 0
        self.warnings: set[str] = set()

    @classmethod
    def sequences(cls, shards: Shards, seq_len: int, *, isolate: bool, labels: Any, tokenizer: Any) -> Sequences:
        return NumberedRows(shards, shards.mixture.first.manifest.seq_len, isolate=True)

    @classmethod
    def batch_shape(cls, options: dict[str, Any], manifest: Manifest, rows: int, seq_len: int) -> tuple[int, int]:
        prompts = rows * max(split.documents / split.rows for split in manifest.splits.values())
        longest = (manifest.longest_document or seq_len) + options["max_new_tokens"]
        return math.ceil(prompts * options["num_generations"]), min(longest, seq_len)

    def begin_run(self, run: Run) -> None:
        first = run.data[0].first
        split = first.manifest.splits[first.split]
        if split.documents > split.rows:
            log.warning(
                f"A row of {first.root} holds {split.documents / split.rows:.1f} prompts on average, and a step takes "
                "all those in its rows. For the batch size to count prompts, convert with --no-packing."
            )
        if self.kl_weight:
            self.start = StartingWeights(run.optimizer)
            if run.step and not self.start.were_saved:
                raise InputError(
                    "This run began without a KL term, so it has not kept its starting weights. Set task.kl_weight=0, "
                    "or start a new run from this one's weights."
                )

    def prepare_batch(self, batch: Batch, run: Run) -> Batch:
        """The samples of each prompt, one a row."""
        sampling = Sampling(self.max_new_tokens, seed=run.seed)
        samples = self._sample(list(problems_in(batch)), sampling, self.num_generations, run.step)
        rewards = np.array([sample.reward for sample in samples]).reshape(-1, self.num_generations)
        is_flat = np.ptp(rewards, axis=1, keepdims=True) == 0
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
        columns = {
            "advantage": advantages * ~is_flat,  # a mean of equal numbers may be rounded
            "train/reward": rewards,
            "train/no_signal_share": np.broadcast_to(is_flat, rewards.shape),
            "train/completion_length": [len(sample.completion.tokens) for sample in samples],
            "train/truncated_share": [not sample.completion.is_ended for sample in samples],
        }
        if len(self.rewards) > 1:
            columns |= {f"train/reward.{name}": [sample.rewards[name] for sample in samples] for name in self.rewards}
        self._report(run, samples, has_signal=not is_flat.all())
        batch = _as_batch(samples, columns, rows=max(self.ranks.each(samples.__len__)))
        return batch | {"reference": self._reference(batch, run)} if self.start else batch

    def forward(self, batch: Batch) -> Tensor:
        log_probs, is_scored = self.network.log_probs(batch["input_ids"], batch["targets"]), batch["targets"] != IGNORE
        tokens = is_scored.sum()
        for name in (name for name in batch if name.startswith("train/")):
            self.tally(name.removeprefix("train/"), batch[name].sum(), batch["real"].sum())
        if self.start:
            gap = batch["reference"] - log_probs  # 0 where nothing is scored
            divergence = (gap.expm1() - gap).sum()
            self.tally("kl", divergence, tokens)
            self.terms = {"kl": self.kl_weight * divergence / tokens.clamp(min=1)}
        # The samples are from these very weights, so the ratio is 1, where it is not clipped. Only its gradient acts.
        ratio = (log_probs - log_probs.detach()).exp()
        return -(ratio * batch["advantage"][:, None] * is_scored).sum() / tokens.clamp(min=1)

    def eval_forward(self, batch: Batch, outputs: Any = None) -> dict[str, Tensor]:
        samples = self._sample(list(problems_in(batch)), Sampling(self.max_new_tokens, temperature=0), 1, 0)
        self.evaluated += samples[: _SHOWN - len(self.evaluated)]
        sums = {
            "reward": math.fsum(sample.reward for sample in samples),
            "exact_match": sum(exact_match(*sample.texts) for sample in samples),
            "prompts": len(samples),
        }
        return {name: torch.tensor(float(total), device=batch["real"].device) for name, total in sums.items()}

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else {name: Ratio(name, "prompts") for name in self.directions}

    def tables(self, metrics: dict[str, Metric]) -> Tables:
        shown, self.evaluated = self.evaluated, []
        return {"completions": _table(shown)}

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self.network, self.decoder.ending_ids, self.bos, self.ranks)

    def _sample(self, problems: list[Problem], sampling: Sampling, count: int, step: int) -> list[_Sample]:
        """`count` rewarded completions of each problem. All ranks call it together, and all hear of a failure."""
        context = self.network.max_seq_len
        requests = [
            Request(prompt, (step, *key, copy), min(self.max_new_tokens, context + 1 - len(prompt)))
            for key, prompt, _ in problems
            for copy in range(count)
        ]
        completions = self._generator.complete(requests, sampling)
        self.reshard()
        if any(len(got.tokens) < self.max_new_tokens and not got.is_ended for got in completions):
            self._warn_once(
                f"Some completions are cut off before task.max_new_tokens, as the model takes only {context:,} tokens "
                "with the prompt. To give them room, convert with a larger --seq-len."
            )
        if any(len(problem.answer) > self.max_new_tokens + 1 for problem in problems):
            self._warn_once(
                f"Some reference answers are longer than task.max_new_tokens, {self.max_new_tokens}. Raise it."
            )
        samples: list[_Sample] = []

        def reward() -> None:
            for number, (_, prompt, answer) in enumerate(problems):
                asked = self.tokenizer.decode(prompt[prompt[0] == self.bos :], clean_up_tokenization_spaces=False)
                expected = self.decoder.text([], answer)
                for completion in completions[number * count : (number + 1) * count]:
                    texts = asked, self.decoder.text([], completion.tokens), expected
                    each = {name: reward_of(name, *texts) for name in self.rewards}
                    total = sum(weight * each[name] for name, weight in self.rewards.items())
                    samples.append(_Sample(prompt, completion, texts, each, total))

        self.ranks.each(reward)
        return samples

    @torch.no_grad()
    def _reference(self, batch: Batch, run: Run) -> Tensor:
        """The starting weights' log-probability of each target."""
        assert self.start
        reference, done = torch.zeros(batch["targets"].shape), 0
        with self.start.swapped_in():
            for part in run.microbatches(batch):
                scores = self.network.log_probs(part["input_ids"], part["targets"])
                reference[done : (done := done + len(scores)), : scores.size(1)] = scores
            self.reshard()
        return reference

    def _report(self, run: Run, samples: list[_Sample], has_signal: bool) -> None:
        if run.step % math.ceil(run.last_step / _TABLES) == 0:
            run.log_table(*_table(samples[:_SHOWN]), "train/completions")
        self.steps_without_signal = 0 if self.ranks.any(has_signal)[0] else self.steps_without_signal + 1
        if self.steps_without_signal == min(_PATIENCE, run.last_step):
            self._warn_once(
                f"For {self.steps_without_signal} steps, all samples of each prompt have had the same reward, so they "
                "teach nothing. See the completions in the report: fine-tune first, or change the prompts or rewards."
            )

    def _warn_once(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.add(warning)
            log.warning(warning)


def _table(samples: list[_Sample]) -> tuple[list[str], list[list[Any]]]:
    return _COLUMNS, [[*sample.texts, sample.reward] for sample in samples]


def _as_batch(samples: list[_Sample], columns: dict[str, Any], rows: int) -> Batch:
    """The shortest come first, so that a microbatch holds rows of like length. Fillers give all ranks as many rows."""
    texts = [(sample.prompt, sample.completion.tokens) for sample in samples]
    texts += [([0], [IGNORE])] * (rows - len(samples))
    inputs = [torch.tensor([*prompt, *tokens[:-1]]) for prompt, tokens in texts]
    targets = [torch.tensor([*[IGNORE] * (len(prompt) - 1), *tokens]) for prompt, tokens in texts]
    batch = {"input_ids": pad_sequence(inputs, True), "targets": pad_sequence(targets, True, IGNORE)}
    batch |= {"lengths": torch.tensor(list(map(len, inputs))), "real": torch.arange(rows) < len(samples)}
    batch["weights"] = (batch["targets"] != IGNORE).sum(1)
    for name, values in columns.items():
        batch[name] = torch.from_numpy(np.pad(np.ravel(values).astype(np.float32), (0, rows - len(samples))))
    order = batch["lengths"].argsort(stable=True)
    return {name: column[order] for name, column in batch.items()}
