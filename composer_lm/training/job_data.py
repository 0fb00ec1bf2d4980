"""Finding and checking the shards that a job trains on, evaluates and tests. It imports no torch."""

import logging
from contextlib import suppress
from functools import partial

from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.data.foundry.untokenized import tokenized
from composer_lm.data.mixture import Mixture
from composer_lm.data.source import MissingSplit
from composer_lm.recipe.durations import Clock
from composer_lm.recipe.loaders import Dataset, EvalLoader
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.tokenizing.tokenizer import load_tokenizer

log = logging.getLogger(__name__)


def find_train(recipe: Recipe) -> Mixture:
    return _find(recipe.train_loader.dataset, recipe.place("train_loader.dataset"), recipe, is_training=True)


def find_evals(recipe: Recipe, train: Mixture, clock: Clock) -> list[tuple[EvalLoader, Mixture]]:
    evals = []
    for loader in recipe.eval_loader:
        if data := _find_scored(recipe, "eval_loader", loader, train, clock):
            evals.append((loader, data))
        else:
            log.warning(f"The shards have no '{loader.dataset.split}' split, so it will not be evaluated.")
    return evals


def find_test(recipe: Recipe, train: Mixture, clock: Clock) -> tuple[EvalLoader, Mixture] | None:
    """The recipe's `test_loader`, or else a `test` split beside the evaluation's or the training shards."""
    if recipe.test_checkpoint == "none":
        return None
    candidates = [recipe.test_loader] if recipe.test_loader else []
    if not candidates and all(loader.prefix != "test" for loader in recipe.eval_loader):
        for dataset in (loader.dataset for loader in (*recipe.eval_loader[:1], recipe.train_loader)):
            if not dataset.streams and dataset.split in ("train", "val"):  # or its folder is not laid out by split
                beside = Dataset(local=dataset.local, remote=dataset.remote, split="test")
                candidates.append(EvalLoader(dataset=beside, optional=True))
    for loader in candidates:
        if data := _find_scored(recipe, "test_loader", loader, train, clock):
            return loader, data
    if recipe.test_checkpoint != "auto":
        raise recipe.place("test_checkpoint").error("there is no test split. Convert with --test, or set none.")
    return None


def _find(dataset: Dataset, place: Place, recipe: Recipe, is_training: bool = False) -> Mixture:
    tokenizer = partial(load_tokenizer, recipe.tokenizer) if recipe.tokenizer else None
    of_tokens = tokenized(dataset, recipe)
    mixture = Mixture.find(of_tokens, tokenizer)
    if is_training and of_tokens != dataset:
        mixture = _as_first_released(dataset, recipe, mixture)
    if dataset.cache_limit is not None:
        sizes = [size for source in mixture.sources if source.cache for size in source.entries.sizes]
        if not sizes:
            raise (place / "cache_limit").error("without `remote`, `local` is the only copy, not a cache. Remove it.")
        if dataset.cache_limit < (least := 2 * max(sizes)):
            raise (place / "cache_limit").error(f"the cache must hold two shards. Raise it to {least} or more.")
    if dataset.num_canonical_nodes > mixture.rows:
        raise (place / "num_canonical_nodes").error(f"an epoch has only {mixture.rows} rows. Lower it.")
    return mixture


def _as_first_released(dataset: Dataset, recipe: Recipe, current: Mixture) -> Mixture:
    """The first release tokenized Foundry's data otherwise. A run that it began continues on what it has cached."""
    saved = CheckpointStore(Store(recipe.save_folder)) if recipe.save_folder and recipe.autoresume else None
    if not (saved and (names := saved.complete())):
        return current
    with suppress(InputError):
        if (begun_on := saved.record(names[-1]).data) != current.fingerprint:
            released = Mixture.find(tokenized(dataset, recipe, as_released=True), None)
            return released if released.fingerprint == begun_on else current
    return current


def _find_scored(recipe: Recipe, key: str, loader: EvalLoader, train: Mixture, clock: Clock) -> Mixture | None:
    try:
        data = _find(loader.dataset, recipe.place(key), recipe)
    except MissingSplit:
        if loader.optional:
            return None
        raise
    owner = f"the training data's ({train.first.root}/tokenizer)"
    data.first.check_tokenizer(train.first.manifest.tokenizer.fingerprint, owner)
    if data.first.manifest.labels or train.first.manifest.labels:
        data.first.check_labels(train.first.manifest.labels, train.first.manifest.text_pairs)
    data.pieces_scored(clock.seq_len)
    return data
