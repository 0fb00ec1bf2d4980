"""`generate --prompts`: new labelled rows, from a model that has learned to write a text for a label."""

import json
import logging
import random
from typing import Any

from tqdm import tqdm

from composer_lm.workflows.generate import load_writer
from composer_lm.workflows.outputs import refuse_as_output
from data_tools.common.errors import InputError
from data_tools.common.ownership import is_among
from data_tools.common.storage import Store
from data_tools.common.text import decode

log = logging.getLogger(__name__)

_TRIES_A_ROW = 5


def augment(
    model: str, prompts: str, count: int, out: str, loading: dict[str, Any], seed: int | None = None, **sampling: Any
) -> int:
    """Write `count` texts for each line of `prompts`, which is their label. Returns how many there are."""
    labels = _read_labels(prompts)
    if not out.endswith(".jsonl") or is_among(Store(out), [prompts]):
        raise InputError(f"--out {out} must be a JSONL file of its own. Give a name such as augmented.jsonl.")
    refuse_as_output(out, model, [])
    if sampling.get("temperature") == 0 and count > 1:
        raise InputError("At temperature 0 every text for a label is the same. Raise --temperature.")
    Store(out.rpartition("/")[0] or ".").check_writable()
    trained = load_writer(model, **loading)

    from composer_lm.data.labelled import label_prompt
    from composer_lm.models.generation import encode_prompt, sample

    tokenizer, seeds = trained.tokenizer, random.Random(seed)
    encoded = {label: encode_prompt(tokenizer, label_prompt(label)) for label in labels}
    sampling["stop_id"] = tokenizer.eos_token_id
    rows: dict[str, str] = {}  # text -> label
    cut = 0
    for label in tqdm(labels, "Writing", unit="label", leave=False, disable=None):
        before = len(rows)
        for _ in range(_TRIES_A_ROW * count):
            if len(rows) - before == count:
                break
            tokens = list(sample(trained.network, encoded[label], seed=seeds.getrandbits(63), **sampling))
            if (text := tokenizer.decode(tokens, skip_special_tokens=True).strip()) and text not in rows:
                rows[text] = label
                cut += len(tokens) == sampling["max_new_tokens"]
        if len(rows) - before < count:
            log.warning(f"Only {len(rows) - before} different texts for '{label}'. Raise --temperature for more.")
    if cut:
        log.warning(
            f"Texts cut off before their end: {cut:,} of {len(rows):,}. Raise --max-new-tokens, or train longer."
        )
    Store(out).write(
        "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows.items()).encode()
    )
    return len(rows)


def _read_labels(prompts: str) -> list[str]:
    try:
        lines = decode(Store(prompts).read()).splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {prompts}: {error}. Give a UTF-8 file with one label a line.") from None
    if labels := list(dict.fromkeys(" ".join(line.split()) for line in lines if line.strip())):
        return labels
    raise InputError(f"{prompts} is empty. Give a file with one label a line.")
