"""Foundry's `text` and `finetuning` loaders."""

import os
from pathlib import Path
from typing import Any

import xxhash

from composer_lm.recipe.foundry.section import SPEED_ONLY, Section
from data_tools.common.storage import is_url

# The variable that holds, by the name of its folder, each set of examples that is to be tokenized when the job starts.
EXAMPLES = "finetuning_examples"
_DOWNLOADS = "download_retry download_timeout validate_hash keep_zip"
_ID_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ORDER = ["shuffle", "shuffle_seed", "shuffle_algo", "shuffle_block_size", "num_canonical_nodes", "epoch_size"]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "composer-lm")


def translate_loaders(top: Section) -> None:
    _loader(top / "train_loader", top)
    if isinstance(given := top.values.get("eval_loader"), list):
        listed = [(top.place / "eval_loader" / n, each) for n, each in enumerate(given) if isinstance(each, dict)]
        evaluated = [Section(values, place, top.notes) for place, values in listed]
    else:
        evaluated = [top / "eval_loader"]
        evaluated[0].default(label="val")
    for loader in evaluated:
        (loader / "dataset").default(split=None)
        if loader.values.pop("drop_last", False):
            loader.note("drop_last", "left out: evaluation counts every row")
        _loader(loader, top)


def _loader(loader: Section, top: Section) -> None:
    dataset = loader / "dataset"
    if not loader.values.get("dataset"):
        return
    loader.replace("pin_memory prefetch_factor persistent_workers timeout", SPEED_ONLY)
    dataset.drop_nulls(but="split")
    dataset.only("Make it equal the recipe's max_seq_len.", max_seq_len=top.values.get("max_seq_len"))
    dataset.replace(f"{_DOWNLOADS} predownload partition_algo", SPEED_ONLY)
    dataset.only(sampling_method="balanced", sampling_granularity=1, batching_method="random")
    dataset.only(allow_unsafe_types=False, replication=1, seq_parallel_replication=1)
    dataset.default(shuffle_seed=9176)
    if loader.choose("name", {"text": False, "finetuning": True}, "text"):
        if loader.place.key == "train_loader":
            loader.default(drop_last=False)
        _finetuning(dataset, top)
        return
    dataset.replace("token_encoding_type", "replaced by the type that the shards have")
    dataset.replace(
        "override_eos_token_id_mismatch_error override_bos_token_id_mismatch_error", "left out: the id is taken"
    )
    streams = dataset / "streams"
    for stream in (streams / name for name in streams.values):
        stream.drop_nulls()
        stream.replace(_DOWNLOADS, SPEED_ONLY)


def _finetuning(dataset: Section, top: Section) -> None:
    values = dataset.values
    dataset.only(decoder_only_format=True, target_prompts="none", safe_load=False)
    dataset.replace("allow_pad_trimming pad_to_longest max_leftover_bins_to_keep auto_packing_replication", SPEED_ONLY)
    dataset.replace("eos_token_id bos_token_id", "left out: each example is one document")
    shared: dict[str, Any] = {
        "preprocessing_fn": values.pop("preprocessing_fn", None),
        "last_response_only": dataset.choose("target_responses", {"last": True, "all": False}, "last"),
        "packed": values.pop("packing_ratio", 1) != 1,
    }
    id_type = dataset.choose("token_encoding_type", {name: name for name in _ID_TYPES}, "int64")
    streams = dataset / "streams"
    parts = [streams / name for name in streams.values] or [dataset]
    split = values.pop("split", None)
    for part in parts:
        part.drop_nulls()
        part.replace(_DOWNLOADS, SPEED_ONLY)
        named = "hf_name" if "hf_name" in part.values else "remote" if "remote" in part.values else "local"
        examples = (
            _from_the_hub(part, split) | shared if named == "hf_name" else _from_shards(part, split, id_type, shared)
        )
        part.finish(_ORDER if part is dataset else ["proportion", "repeat", "choose"])
        part.note(named, "tokenized once into a cache; each example ends with a scored EOS, or with its turn's end")
        folder = f"examples-{xxhash.xxh64_hexdigest(repr(examples))}"
        (top / "variables").values.setdefault(EXAMPLES, {})[folder] = examples
        part.values |= {"local": str(cache_folder() / folder), "split": "train"}
    if streams.values:
        dataset.replace("local", SPEED_ONLY)
        dataset.finish([*_ORDER, "streams"])
        values["split"] = "train"
    if shared["packed"]:
        dataset.note("packing_ratio", "replaced by filling each row in order, so a batch's examples vary in number")


def _from_the_hub(dataset: Section, split: Any) -> dict[str, Any]:
    if not isinstance(name := dataset.values.pop("hf_name"), str) or is_url(name):
        raise (dataset.place / "hf_name").error(
            "examples must come from the hub, from local files or from MDS shards. Name those, or convert yours with "
            "`composer-lm convert` and give the shards to a `text` loader."
        )
    if not split:
        raise (dataset.place / "split").error("this key is required. Add it, as in `split: train`.")
    return {"hf_name": name, "hf_kwargs": dataset.take("hf_kwargs").values, "split": str(split).replace("-", "_")}


def _from_shards(data: Section, split: Any, id_type: str, shared: dict[str, Any]) -> dict[str, Any]:
    remote, local = data.values.pop("remote", None), data.values.pop("local", None)
    if not isinstance(place := remote or local, str):
        raise (data.place / "hf_name").error("no examples are named. Set this, or `local` or `remote` for MDS shards.")
    return {"hf_name": place, "hf_kwargs": {}, "split": data.values.pop("split", split), "stored_as": id_type} | shared
