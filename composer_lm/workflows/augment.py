"""`generate --prompts`: new labelled rows, from a model that has learned to write a text for a label."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tqdm import tqdm

from composer_lm.workflows.generate import load_writer
from composer_lm.workflows.outputs import check_writable, refuse_as_output
from data_tools.common.errors import InputError
from data_tools.common.ownership import is_among
from data_tools.common.storage import Store
from data_tools.common.text import decode

log = logging.getLogger(__name__)

_TRIES_A_ROW = 5
_TEXTS_AT_ONCE = 512


def augment(
    model: str,
    prompts: str,
    count: int,
    out: str,
    loading: dict[str, Any],
    seed: int | None = None,
    *,
    stop: Sequence[str] = (),
    batch_size: int | None = None,
    **sampling: Any,
) -> int:
    """Write `count` texts for each line of `prompts`, which is their label. Returns how many there are."""
    labels = _read_labels(prompts)
    if not out.endswith(".jsonl") or is_among(Store(out), [prompts]):
        raise InputError(f"--out {out} must be a JSONL file of its own. Give a name such as augmented.jsonl.")
    refuse_as_output(out, model, [])
    if sampling.get("temperature") == 0 and count > 1:
        raise InputError("At temperature 0 every text for a label is the same. Raise --temperature.")
    check_writable(out)
    trained = load_writer(model, **loading)

    from composer_lm.data.labelled import label_prompt
    from composer_lm.models.generation.batched import Generator, Request
    from composer_lm.models.generation.prompts import encode_prompt
    from composer_lm.models.generation.sampling import Sampling
    from composer_lm.models.generation.text import Decoder

    tokenizer, settings = trained.tokenizer, Sampling(seed=seed, **sampling)
    generator = Generator(trained.network, [tokenizer.eos_token_id], batch_size=batch_size)
    decoder, specials = Decoder(tokenizer, stops=stop), set(tokenizer.all_special_ids)
    encoded = [encode_prompt(tokenizer, label_prompt(label)) for label in labels]
    found: list[list[str]] = [[] for _ in labels]
    seen, tried, cut = {""}, [0] * len(labels), 0

    def next_requests() -> Iterator[Request]:
        for number, texts in enumerate(found):
            for _ in range(min(count - len(texts), _TRIES_A_ROW * count - tried[number])):
                tried[number] += 1
                yield Request(encoded[number], (number, tried[number]))

    with tqdm(desc="Writing", total=count * len(labels), leave=False, disable=None) as progress:
        while requests := list(islice(next_requests(), _TEXTS_AT_ONCE)):
            completions = generator.complete(requests, settings, lambda _, tokens: decoder.has_stop([], tokens))
            for request, (tokens, is_ended) in zip(requests, completions, strict=True):
                if (text := decoder.text([], [token for token in tokens if token not in specials]).strip()) not in seen:
                    seen.add(text)
                    found[request.key[0]].append(text)
                    cut += not is_ended
                    progress.update()
    rows = [{"text": text, "label": label} for label, texts in zip(labels, found, strict=True) for text in texts]
    for label, texts in zip(labels, found, strict=True):
        if len(texts) < count:
            log.warning(f"Only {len(texts)} different texts for '{label}'. Raise --temperature for more.")
    if cut:
        log.warning(
            f"Texts cut off before their end: {cut:,} of {len(rows):,}. Raise --max-new-tokens, or train longer."
        )
    Store(out).write("".join(json.dumps(row) + "\n" for row in rows).encode())
    return len(rows)


def _read_labels(prompts: str) -> list[str]:
    try:
        lines = decode(Store(prompts).read()).splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {prompts}: {error}. Give a UTF-8 file with one label a line.") from None
    if labels := list(dict.fromkeys(" ".join(line.split()) for line in lines if line.strip())):
        return labels
    raise InputError(f"{prompts} is empty. Give a file with one label a line.")
