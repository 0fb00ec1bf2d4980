"""The tokenizers that the converter makes itself: `bytes`, `chars`, `bpe:N`, and one like a pretrained model's."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_tools.common.cores import tokenizer_threads
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import PLAIN_SETTINGS, FastTokenizer

log = logging.getLogger(__name__)

EOS = "<|endoftext|>"
BPE_SIZES = range(257, 1_000_001)  # the smallest holds every byte, and EOS
SAMPLE_BYTES = 64_000_000
_EXCERPT_CHARACTERS = 16_384


@dataclass(frozen=True)
class TokenizerChoice:
    kind: str  # bytes, chars, bpe, pretrained, or like (for --tokenizer-like)
    size: int = 0

    @classmethod
    def parse(cls, name: str) -> "TokenizerChoice":
        if name in ("bytes", "chars"):
            return cls(name)
        if match := re.fullmatch("bpe:([0-9]+)", name):
            if int(match[1]) not in BPE_SIZES:
                raise InputError(
                    f"--tokenizer {name} is out of range. Give a size from {BPE_SIZES[0]} (every byte, and EOS) "
                    f"to {BPE_SIZES[-1]}, such as bpe:4096."
                )
            return cls("bpe", int(match[1]))
        if re.fullmatch(r"bytes?|char(acter)?s?|bpe(:.*|[-_= ]?\d*)", name.lower()) and not Path(name).is_dir():
            meant = {"by": "bytes", "ch": "chars", "bp": "bpe:4096"}[name.lower()[:2]]
            raise InputError(f"--tokenizer {name} is not known. Did you mean '{meant}'?")
        return cls("pretrained")


def byte_tokenizer() -> FastTokenizer:
    """A tokenizer with one token for each byte, whose id is the byte's value."""
    # Byte-level tokenizers write a printable byte as itself, and the others, in order, as characters from U+0100.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _with_eos(backend)


def character_tokenizer(alphabet: Iterable[str]) -> FastTokenizer:
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(sorted(alphabet))}, merges=[]))
    backend.decoder = decoders.Fuse()
    return _with_eos(backend)


def bpe_tokenizer(size: int, texts: Iterable[str], corpus_bytes: int, workers: int) -> FastTokenizer:
    """Byte-level BPE like GPT-2's, of `size` tokens with EOS, trained on a bounded sample of the texts."""
    log.info(f"Training a tokenizer of {size:,} tokens")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - 1, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    with tokenizer_threads(workers):
        backend.train_from_iterator(sample(texts, SAMPLE_BYTES / corpus_bytes), trainer)
    tokenizer = _with_eos(backend)
    if len(tokenizer) < size:
        log.warning(f"The text is too short for {size:,} tokens: the tokenizer has {len(tokenizer):,}.")
    return tokenizer


def tokenizer_like(model: FastTokenizer, texts: Iterable[str], corpus_bytes: int, workers: int) -> FastTokenizer:
    """A tokenizer of the same kind and size as `model`, with its special tokens, trained on a sample of the texts."""
    log.info(f"Training a tokenizer of {len(model):,} tokens like {model.name_or_path}")
    description = json.loads(model.backend_tokenizer.to_str())["model"]
    # The trainers leave out the byte tokens, and every character that the sample lacks would then be unknown.
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if description.get("byte_fallback") else []
    with tokenizer_threads(workers):
        batches = ([excerpt] for excerpt in sample(texts, SAMPLE_BYTES / corpus_bytes))
        trained = model.train_new_from_iterator(batches, len(model) - len(fallback), show_progress=False)
    if fallback:
        backend = json.loads(trained.backend_tokenizer.to_str())
        vocabulary = backend["model"]["vocab"]
        if isinstance(vocabulary, dict):
            vocabulary |= {token: len(vocabulary) + n for n, token in enumerate(fallback)}
        else:
            vocabulary += [[token, 0.0] for token in fallback]
        backend["model"]["byte_fallback"] = True
        trained.backend_tokenizer.model = Tokenizer.from_str(json.dumps(backend)).model
    if len(trained) < len(model):
        log.warning(f"The text is too short for {len(model):,} tokens: the tokenizer has {len(trained):,}.")
    return trained


def sample(texts: Iterable[str], share: float) -> Iterator[str]:
    """Excerpts that make up `share` of the texts, spread evenly over them."""
    seen = taken = 0
    for text in texts:
        for start in range(0, len(text), _EXCERPT_CHARACTERS):
            excerpt = text[start : start + _EXCERPT_CHARACTERS]
            if taken <= seen * share:
                taken += len(excerpt)
                yield excerpt
            seen += len(excerpt)


def _with_eos(backend: Tokenizer) -> FastTokenizer:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, **PLAIN_SETTINGS)
