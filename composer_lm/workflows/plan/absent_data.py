"""A job for a recipe whose shards have not been made yet."""

import json
import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

from composer_lm.data.foundry.untokenized import untokenized_bytes
from composer_lm.data.mixture import Mixture
from composer_lm.distributed.world import World
from composer_lm.recipe.durations import Clock, parse
from composer_lm.recipe.limits import EPOCH_ROWS
from composer_lm.recipe.loaders import Dataset, EvalLoader, Loader
from composer_lm.recipe.schema import Recipe
from composer_lm.tasks.choice import POST_TRAINING
from composer_lm.training.job import Job
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest, Split, TokenizerInfo
from data_tools.output.shards import INDEX
from data_tools.tokenizing import tokenizer as tokenizing

_SEQ_LEN, _VOCAB_SIZE, _TOKENS = 2048, 50257, 10**9
_BYTES_PER_TOKEN = 4


def absent_shards(dataset: Dataset) -> str | None:
    """A place where the dataset expects shards, and that holds nothing at all. Anything else is `train`'s to judge."""
    try:
        Mixture.find(dataset, None)
    except InputError:
        places = [each.remote or each.local or "" for each in dataset.streams.values() or [dataset]]
        return next((place for place in places if not Store(place).files()), None)
    return None


def assumed_job(
    recipe: Recipe, world: World, seq_len: int | None, vocab_size: int | None, tokens: int | None
) -> tuple[Job, str]:
    """The job on shards that have a manifest and no rows, and what was assumed of them."""
    seq_len = seq_len or recipe.max_seq_len or min(_SEQ_LEN, _context(recipe))
    own_vocab_size = recipe.model.get("vocab_size")  # not yet checked
    vocab_size = vocab_size or (own_vocab_size if isinstance(own_vocab_size, int) else _VOCAB_SIZE)
    rows = recipe.train_loader.dataset.epoch_size
    if rows and tokens:
        raise InputError("The recipe's epoch_size already says how long an epoch is. Leave --data-tokens out.")
    if rows or tokens or parse(recipe.max_duration)[1] == "ep":
        rows = rows or math.ceil((tokens or _TOKENS) / seq_len)
        amount = f"{rows * seq_len:,} tokens an epoch"
    else:
        rows, amount = math.ceil(_run_tokens(recipe, seq_len) / seq_len), "just enough text for one pass"
    with tempfile.TemporaryDirectory(prefix="composer-lm-plan-") as folder:
        splits = dict.fromkeys(("train", "test"), Split(rows, tokens=rows * seq_len, bytes=rows * seq_len, rows=rows))
        for split in splits:
            (Store(folder) / split / INDEX).write(json.dumps({"version": 2, "shards": [{"samples": rows}]}).encode())
        manifest = Manifest(seq_len, "uint32", TokenizerInfo("assumed", "", vocab_size, 0), splits, {})
        if recipe.model.get("name") == "hf_classifier":
            weights = recipe.model.get("class_weights")
            labels = list(dict.fromkeys([*map(str, weights if isinstance(weights, dict) else ()), "0", "1"]))
            counted = {name: replace(split, label_counts=[1] * len(labels)) for name, split in splits.items()}
            manifest = replace(manifest, kind="labelled", labels=labels, splits=counted)
            amount = f"{len(labels)} classes in {amount}"
        if recipe.task and recipe.task["name"] in POST_TRAINING:
            manifest = replace(manifest, kind=POST_TRAINING[recipe.task["name"]][0])
        manifest.write(Store(folder))
        loaders = {key: _with_loaders_at(value, folder) for key, value in recipe}
        phases = [phase.model_copy(update={"streams": {}}) for phase in recipe.phases]
        job = Job.prepare(recipe.model_copy(update=loaders | {"phases": phases}), world)
    assumed = f"rows of {seq_len:,} tokens (--seq-len), a vocabulary of {vocab_size:,} (--vocab-size)"
    return replace(job, recipe=recipe), f"{assumed} and {amount} (--data-tokens)"


def _run_tokens(recipe: Recipe, seq_len: int) -> int:
    first = recipe.global_train_batch_size
    clock = Clock(first, recipe.max_seq_len or seq_len, first * EPOCH_ROWS).lasting(recipe.max_duration)
    for phase in (phase for phase in recipe.phases if phase.global_train_batch_size):
        clock = clock.changing_batch_size(clock.steps(phase.start), phase.global_train_batch_size or first)
    return math.ceil(clock.rows(clock.total_steps) / first) * first * clock.seq_len  # `drop_last` takes none off that


def job_on_text(
    recipe: Recipe, world: World, text_bytes: int, seq_len: int | None, vocab_size: int | None, tokens: int | None
) -> tuple[Job, str]:
    """`assumed_job` for shards of text, which `train` would tokenize first. That can take hours."""
    vocab_size = vocab_size or tokenizing.vocab_size(tokenizing.load_tokenizer(str(recipe.tokenizer)))
    estimate = None if recipe.train_loader.dataset.epoch_size else text_bytes // _BYTES_PER_TOKEN
    return assumed_job(recipe, world, seq_len, vocab_size, tokens or estimate)


def without_text_evaluation(recipe: Recipe) -> Recipe:
    """The recipe with the training shards in place of any that are still text. A plan scores none of them."""

    def tokens_only(loader: Any) -> Any:
        if not (loader and untokenized_bytes(loader.dataset, recipe)):
            return loader
        return loader.model_copy(update={"dataset": recipe.train_loader.dataset, "label": loader.prefix})

    evals, test = list(map(tokens_only, recipe.eval_loader)), tokens_only(recipe.test_loader)
    return recipe.model_copy(update={"eval_loader": evals, "test_loader": test})


def _context(recipe: Recipe) -> int:
    """The longest row that a pretrained model takes. If it cannot be read, building it will say why."""
    if name := recipe.model.get("pretrained_model_name_or_path"):
        from composer_lm.models.hf.hub import HubModel, context_of

        with suppress(InputError):
            return context_of(HubModel(str(name), recipe.model.get("revision")).config())
    return _SEQ_LEN


def _with_loaders_at(value: Any, folder: str) -> Any:
    """A recipe's value, with any loader in it turned to `folder`."""
    if isinstance(value, list):
        return [_with_loaders_at(item, folder) for item in value]
    label = {"label": value.prefix} if isinstance(value, EvalLoader) else {}
    return value.model_copy(update={"dataset": Dataset(local=folder), **label}) if isinstance(value, Loader) else value
