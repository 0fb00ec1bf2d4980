"""Token shards from another converter, such as LLM Foundry's. They have no manifest, so one is derived from them."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from composer_lm.data.index import read_index, stored_name
from data_tools.common.errors import InputError
from data_tools.common.mds import read_samples
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest, TokenizerInfo
from data_tools.tokenizing.tokenizer import fingerprint, vocab_size


def find_foreign(root: Store, split: str | None) -> tuple[Store, bytes | None]:
    """The split's folder and its index. Shards with no split folders are training data, unless `split` is null."""
    for folder in [*([root / split] if split else []), *([root] if split in (None, "train") else [])]:
        try:
            index = (folder / "index.json").read()
            # Only our converter writes `length`, and its shards count only with their manifest.
            if "length" not in read_index(index)[0]["column_names"]:
                return folder, index
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            continue
    return root, None


def describe_foreign(folder: Store, index: bytes, tokenizer: Callable[[], Any] | None) -> Manifest:
    first = read_index(index)[0]
    encoding = dict(zip(first["column_names"], first["column_encodings"], strict=True)).get("tokens", "")
    if not encoding.startswith(("ndarray", "bytes")):
        raise InputError(
            f"The shards in {folder} have no `tokens` array. If they hold text, convert them first:\n"
            f"  composer-lm convert {folder} --out OUT --tokenizer T --seq-len N"
        )
    if tokenizer is None:
        raise InputError(
            f"The shards in {folder} come from another converter, and do not name their tokenizer. "
            "Name it in the recipe, as in tokenizer=openai-community/gpt2."
        )
    named, tokens = tokenizer(), _first_row(folder, first, encoding)
    if isinstance(tokens, bytes):
        tokens = ids_in(tokens, _id_type(tokens, vocab_size(named), folder))
    bos = named.bos_token_id if named.bos_token_id is not None and named.bos_token_id in tokens else None
    info = TokenizerInfo(named.name_or_path, fingerprint(named), vocab_size(named), named.eos_token_id, bos)
    return Manifest(seq_len=len(tokens), dtype=tokens.dtype.name, tokenizer=info, splits={}, settings={})


def ids_in(column: Any, id_type: str) -> np.ndarray:
    """A column's ids as an array. Older shards hold them as bytes, without their dtype."""
    return np.frombuffer(column, id_type) if isinstance(column, bytes) else np.asarray(column)


def _id_type(row: bytes, vocab_size: int, folder: Store) -> str:
    """The widest type that gives ids of the vocabulary. A wider one than the true one joins two into a huge number."""
    for id_type in ("int64", "uint32", "uint16", "uint8"):
        if row and len(row) % np.dtype(id_type).itemsize == 0:
            ids = ids_in(row, id_type)
            if ids.min() >= 0 and ids.max() < vocab_size and (id_type != "uint8" or vocab_size <= 256):
                return id_type
    raise InputError(
        f"The `tokens` in {folder} are not ids below {vocab_size:,}. Set `tokenizer` to the one that made them."
    )


def read_unpacked(folder: Store, shard: dict[str, Any]) -> bytes:
    """A shard's content, given its entry in the index."""
    from streaming.base.compression import decompress

    file = folder / stored_name(shard)
    try:
        return decompress(shard["compression"], file.read())
    except FileNotFoundError:
        raise InputError(
            f"The shard {file} is missing. Is the dataset being converted again? If not, restore it or convert again."
        ) from None


def raw_samples(folder: Store, shard: dict[str, Any]) -> Iterator[dict[str, bytes]]:
    """Each sample's columns, not yet decoded. A shard that holds pickles is refused."""
    if "pkl" in shard["column_encodings"]:
        raise InputError(f"The shards in {folder} hold pickles, which could run any code. Convert them again.")
    return read_samples(io.BytesIO(read_unpacked(folder, shard)), shard)


def _first_row(folder: Store, shard: dict[str, Any], encoding: str) -> Any:
    from streaming.base.format.mds.encodings import mds_decode

    return mds_decode(encoding, next(raw_samples(folder, shard))["tokens"])
