"""`eval --data`: a model's metrics on one split, each row counted once."""

import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from tqdm import tqdm

from composer_lm import registry
from composer_lm.data.bos import warn_of_a_missing_bos
from composer_lm.data.mixture import Mixture
from composer_lm.data.source import Source
from composer_lm.distributed.world import World, keep_freed_memory
from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.tasks.choice import POST_TRAINING, check_data, data_obstacle, task_of
from data_tools.common.errors import InputError
from data_tools.common.storage import is_url
from data_tools.output.inspection import read_documents
from data_tools.tokenizing.tokenizer import fingerprint

log = logging.getLogger(__name__)

_TOKENS_PER_BATCH = 4096


def score(
    model: str, data: str, split: str = "val", which: str | None = None, *, documents: bool = False, **loading: Any
) -> dict[str, float]:
    """With `documents`, their text is scored whole under the model's own tokenizer, and not the rows as they are."""
    return score_shards(cache(partial(load_model, model, which, **loading)), model, data, split, documents)


def score_shards(load: Callable[[], Trained], model: str, data: str, split: str, documents: bool) -> dict[str, float]:
    """`load` gives the model of that name. It is called only once the shards have been found."""
    local, remote = (None, data) if is_url(data) else (data, None)
    source = Source.find(local, remote, split, lambda: load().tokenizer)
    if documents and source.manifest.kind != "text":
        raise InputError(f"--documents scores plain text, and {data} holds other rows. Leave it out.")
    keep_freed_memory()
    trained = load()
    check_data(source, trained.network)
    own = _own_task(trained, source)
    scorer = own or task_of(trained.network, trained.tokenizer)
    batches = _documents(trained, data, split) if documents else _rows(trained, source, model, scorer, bool(own))

    from composer_lm.distributed.devices import fastest_device
    from composer_lm.evals.evaluator import score_batches

    device = fastest_device()
    batches = tqdm(batches, "Scoring", unit="batch", leave=False, disable=None)
    scores, _ = score_batches(scorer.to(device), batches, device)
    return {f"{split}/{name}": value for name, value in scores.items()}


def _own_task(trained: Trained, source: Source) -> Any:
    """The post-training task of the model's run, if that can score these shards."""
    if not (saved := (trained.recipe or {}).get("task")):
        return None
    name, obstacle = saved["name"], ""
    if name in POST_TRAINING and not data_obstacle(name, source, trained.network.max_seq_len):
        options = {key: value for key, value in saved.items() if key != "name"}
        if unknown := [reward for reward in options.get("rewards", ()) if reward not in registry.rewards]:
            raise InputError(f"The run has its own reward '{unknown[0]}'. Name the file that has it with --code-path.")
        task = registry.tasks.load(name)(trained.network, trained.tokenizer, **options)
        task.saved_state = trained.task_state or task.saved_state
        if not (obstacle := task.scoring_obstacle(source)):
            return task
    log.warning(
        f"The model was trained on the task '{name}'. These are the built-in metrics, not its own. {obstacle}".strip()
    )
    return None


def _rows(trained: Trained, source: Source, name: str, task: Any, is_own_task: bool) -> Iterable[Any]:
    try:
        source.check_tokenizer(fingerprint(trained.tokenizer), f"that of {name}")
    except InputError as error:
        if source.manifest.kind != "text":
            raise
        raise InputError(f"{error} Or pass --documents, to score the same text under the model's own.") from None
    warn_of_a_missing_bos(source, trained.tokenizer)

    from composer_lm.data.loader import BatchLoader
    from composer_lm.data.shards import Shards

    seq_len = min(trained.network.max_seq_len, source.manifest.seq_len)
    shards, context = Shards(Mixture.of(source)), trained.network.max_seq_len
    isolate = source.manifest.kind != "labelled" and (is_own_task or _isolates(trained, source))
    sequences = task.sequences(shards, context, isolate=isolate, labels=trained.labels, tokenizer=trained.tokenizer)
    return BatchLoader(sequences, max(1, _TOKENS_PER_BATCH // seq_len), World())


def _isolates(trained: Trained, source: Source) -> bool:
    """Whether to score documents apart: as the model was trained if that is known, and otherwise only for chats."""
    from composer_lm.models.probes import can_isolate

    network = trained.network
    isolates = network.isolates_documents
    if not isolates and not trained.record and source.manifest.kind == "dialogue":
        isolates = can_isolate(network)
    log.info(f"Each document of a row is scored {'alone' if isolates else 'after those before it'}.")
    return isolates


def _documents(trained: Trained, data: str, split: str) -> Iterable[Any]:
    from composer_lm.data.collation import document_batches

    seq_len = min(trained.network.max_seq_len, _TOKENS_PER_BATCH)
    texts = (document["text"] for document in read_documents(data, split))
    return document_batches(texts, trained.tokenizer, seq_len, _TOKENS_PER_BATCH // seq_len)
