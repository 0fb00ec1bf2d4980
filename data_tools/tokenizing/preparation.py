"""Surveys the corpus and makes the tokenizer. Under --max-tokens each needs the other, so they are done together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from data_tools.common.cores import tokenizer_threads, usable_cores
from data_tools.common.errors import InputError
from data_tools.common.records import Document, texts
from data_tools.common.workers import Workers
from data_tools.filters.survey import Kept, Survey, Surveyor
from data_tools.tokenizing import vocabularies
from data_tools.tokenizing.budget import size_within
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.encoding import Encoder, EncodingRules
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.tokenizer import FastTokenizer, load_tokenizer

# Under --max-tokens, a new tokenizer is trained on at most this many characters for each token of the budget.
_CHARACTERS_PER_TOKEN = 8
_LIKELY_BYTES_PER_TOKEN = 5  # sizes the first sample; one that is too small is tokenized again


class TokenizerMaker:
    """Loads the tokenizer that the flags name, or trains it."""

    def __init__(self, name: str, train_like: bool, customization: Customization) -> None:
        self.choice = vocabularies.TokenizerChoice("like") if train_like else vocabularies.TokenizerChoice.parse(name)
        self._customized = customization.apply
        self._like = self._customized(load_tokenizer(name)) if train_like else None
        self.pretrained = self._customized(load_tokenizer(name)) if self.choice.kind == "pretrained" else None
        self.ready = self.stand_in if self.choice.kind == "bytes" else self.pretrained  # None if it must be trained

    @cached_property
    def stand_in(self) -> FastTokenizer:
        """A tokenizer with the final one's special tokens and template, for use before that is trained."""
        return self.pretrained or self._like or self._customized(vocabularies.byte_tokenizer())

    def train(self, training: Iterable[str], corpus_bytes: int, alphabet: set[str], threads: int) -> FastTokenizer:
        if self.choice.kind == "chars":
            return self._customized(vocabularies.character_tokenizer(alphabet))
        if self._like is not None:
            return self._customized(vocabularies.tokenizer_like(self._like, training, corpus_bytes, threads))
        return self._customized(vocabularies.bpe_tokenizer(self.choice.size, training, corpus_bytes, threads))


@dataclass
class Preparer:
    """Call `run_survey`, then `make_tokenizer`. A conversion that is up to date stops between them."""

    maker: TokenizerMaker
    surveyor: Surveyor
    workers: Workers
    max_tokens: int | None = None
    rules: EncodingRules = field(default_factory=EncodingRules)

    def __post_init__(self) -> None:
        self._tokenizer = self.maker.ready

    def run_survey(self) -> Survey:
        """Read the corpus. A token budget is first turned into an amount of text, which takes a tokenizer."""
        if not self.max_tokens:
            return self._survey(None)
        if self._tokenizer is None:
            self.make_tokenizer(self._survey(_CHARACTERS_PER_TOKEN * self.max_tokens))
        samples = self.surveyor.samples(_LIKELY_BYTES_PER_TOKEN * self.max_tokens)
        budget = self.max_tokens, self._tokenizer, self.rules
        sizes = (self.workers.call(_size_within, *sample, *budget) for sample in samples)
        return self._survey(next(filter(None, sizes), None))

    def make_tokenizer(self, survey: Survey) -> FastTokenizer:
        """The tokenizer that is already at hand, or else a new one, trained on the surveyed text."""
        if self._tokenizer is None:
            arguments = self.maker, survey.kept, survey.bytes, survey.alphabet, self.workers.threads
            self._tokenizer = self.workers.call(_train, *arguments)
        return self._tokenizer

    def _survey(self, max_size: int | None) -> Survey:
        survey = self.surveyor.survey(max_size)
        if survey.token_file and self.maker.pretrained is None:
            raise InputError(
                f"{survey.token_file} holds ids already. Give the tokenizer that made them, by its Hugging Face name "
                "or folder, such as --tokenizer openai-community/gpt2."
            )
        return survey


def _train(maker: TokenizerMaker, kept: Kept, size: int, alphabet: set[str], threads: int | None) -> FastTokenizer:
    # Merges learnt from held-out text would make the validation score too good.
    training = (text for split, record in kept.documents() if split == "train" for text in texts(record))
    return maker.train(training, size, alphabet, threads or usable_cores())


def _size_within(
    kept: Kept, is_all: bool, max_tokens: int, tokenizer: FastTokenizer, rules: EncodingRules
) -> int | None:
    def size_with(engine: str) -> int | None:
        documents = (Document(split, record) for split, record, *_ in kept.measured() if split == "train")
        with tokenizer_threads(1):
            return size_within(max_tokens, documents, Encoder(tokenizer, engine, rules), is_all)

    try:
        return size_with(choose_engine(tokenizer, max_tokens, keeps_special=rules.keeps_special))
    except Disagreement:
        return size_with(REFERENCE)
