"""The libraries that turn text into ids. Hugging Face's defines the ids; a faster one is used while it agrees."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer

from data_tools.tokenizing.adapting import for_gigatoken
from data_tools.tokenizing.tokenizer import FastTokenizer

log = logging.getLogger(__name__)

Engine = Callable[[list[str]], list[np.ndarray]]

REFERENCE = "tokenizers"
FAST_ENGINE_MIN_BYTES = 1_000_000  # with less text, starting a fast engine takes longer than it saves
PROBES = [
    "Hello, world! It's 12345.678 o'clock; they'LL say \"we've won\".",
    "\t\t's  two  spaces \n\n\n   indented\r\n\ttrailing   ",
    " leading space",
    "def f(x):\n    return {'a': x**2}  # ====----____\n",
    "naïve cafe\u0301 İß ﬁ Ａ ² ½ \u00a0\u2009\u200b\u2028\u3000\ufeff\ufffd\x00\x1c\x7f\x85 ▁",
    "日本語のテキスト、한국어 Привет مرحبا ١٢٣ हिन्दी ไทย 🙂👩\u200d👩\u200d👧",
    "a <|endoftext|> b<|endoftext|></s>[SEP]<unk>",
    "a" * 300 + " " * 70 + "0" * 40,
    "\n",
]


class Disagreement(Exception):
    """A fast engine failed, or its ids differ from Hugging Face's."""


@lru_cache(maxsize=2)  # building one takes a tenth of a second
def hugging_face(description: str) -> Engine:
    backend = Tokenizer.from_str(description)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # that is, as ordinary text
    return lambda texts: [
        np.array(encoding.ids, np.uint32) for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)
    ]


def _gigatoken(description: str) -> Engine:
    import gigatoken

    adapted, first_stand_in = for_gigatoken(description)
    encode = gigatoken.Tokenizer.from_json(adapted).backend.encode  # as fast as a batch, which imports `awkward`
    if first_stand_in is None:
        return lambda texts: list(map(encode, texts))
    reference = hugging_face(description)

    def encode_all(texts: list[str]) -> list[np.ndarray]:
        encoded = zip(texts, map(encode, texts), strict=True)
        return [ids if ids.max(initial=0) < first_stand_in else reference([text])[0] for text, ids in encoded]

    return encode_all


# Each builds an engine from the content of a tokenizer.json. They are tried in this order.
FAST_ENGINES: dict[str, Callable[[str], Engine]] = {"gigatoken": _gigatoken}


def description_of(tokenizer: FastTokenizer, keeps_special: bool = False) -> str:
    """The tokenizer.json for an engine. In a text, engines match only the added tokens that are not special."""
    description = tokenizer.backend_tokenizer.to_str()
    if not keeps_special:
        return description
    fields = json.loads(description)
    return json.dumps(fields | {"added_tokens": [token | {"special": False} for token in fields["added_tokens"]]})


def choose_engine(
    tokenizer: FastTokenizer, corpus_bytes: int, after: str | None = None, keeps_special: bool = False
) -> str:
    """The first fast engine that agrees with Hugging Face on `PROBES`. `after` skips past one that has failed."""
    if corpus_bytes < FAST_ENGINE_MIN_BYTES:
        return REFERENCE
    description = description_of(tokenizer, keeps_special)
    reference = hugging_face(description)
    probes = PROBES + [f"a {token}b{token} " for token in tokenizer.get_added_vocab()]
    names = list(FAST_ENGINES)
    for name in names[names.index(after) + 1 if after in names else 0 :]:
        try:
            compare(start(name, description), reference, probes)
        except Disagreement as cause:
            log.info(f"Not tokenizing with {name}: {cause}.")
        else:
            return name
    log.warning("No fast engine supports this tokenizer. Hugging Face's gives the same ids, many times more slowly.")
    return REFERENCE


def start(name: str, description: str) -> Engine:
    """Build a fast engine. Any failure, now or when it encodes, is raised as a `Disagreement`."""
    if name not in FAST_ENGINES:  # the journal of an earlier release may name one
        raise Disagreement("it is no longer supported")
    with _failure_as_disagreement():
        return _failure_as_disagreement()(FAST_ENGINES[name](description))


def compare(engine: Engine, reference: Engine, texts: list[str]) -> None:
    for text, ids, expected in zip(texts, engine(texts), reference(texts), strict=True):
        if not np.array_equal(ids, expected):
            raise Disagreement(f"its ids differ from Hugging Face's for the text that begins {text[:30]!a}")


@contextmanager
def _failure_as_disagreement() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise Disagreement(f"it failed ({cause})") from None
