"""Surveys the corpus and makes the tokenizer. Under --max-tokens each needs the other, so they are done together."""

from dataclasses import replace
from functools import cached_property

from data_tools.common.errors import InputError
from data_tools.common.records import Document, texts
from data_tools.filters.selection import FilteredCorpus, Selection
from data_tools.filters.survey import Survey, survey_corpus
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.fields import RowReading
from data_tools.tokenizing import vocabularies
from data_tools.tokenizing.budget import size_within
from data_tools.tokenizing.checks import TextChecks
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.encoding import Encoder, EncodingRules
from data_tools.tokenizing.engines import REFERENCE, Disagreement, choose_engine
from data_tools.tokenizing.tokenizer import FastTokenizer, load_tokenizer, tokenizer_threads

# Under --max-tokens, a new tokenizer is trained on at most this many characters for each token of the budget.
_CHARACTERS_PER_TOKEN = 8


class Preparer:
    """Call `run_survey`, then `make_tokenizer`. A conversion that is up to date stops between them."""

    def __init__(
        self,
        corpus: Corpus,
        selection: Selection,
        max_tokens: int | None,
        val_fraction: float,
        tokenizer: str,
        train_like: bool,
        workers: int,
        val_count: int | None = None,
        customization: Customization | None = None,
        rules: EncodingRules | None = None,
        pair_format: str = "auto",
        finds_preferences: bool = True,
    ) -> None:
        self._corpus, self._selection, self._max_tokens = corpus, selection, max_tokens
        self._val_fraction, self._val_count, self._workers = val_fraction, val_count, workers
        choice = vocabularies.TokenizerChoice("like") if train_like else vocabularies.TokenizerChoice.parse(tokenizer)
        self._choice = choice
        self._customized, self._rules = (customization or Customization()).apply, rules or EncodingRules()
        self._like = self._customized(load_tokenizer(tokenizer)) if train_like else None
        self.pretrained = self._customized(load_tokenizer(tokenizer)) if choice.kind == "pretrained" else None
        self._tokenizer = self._bytes if choice.kind == "bytes" else self.pretrained
        # One that is yet to be trained will have the special tokens and the template of its stand-in.
        known = self.pretrained or self._like or self._bytes
        self.checks = TextChecks(known, self._rules.keeps_special, pair_format)
        corpus.reading = RowReading(self.checks.chat_pairs, self.checks.check, finds_preferences=finds_preferences)

    @cached_property
    def _bytes(self) -> FastTokenizer:
        return self._customized(vocabularies.byte_tokenizer())

    def run_survey(self) -> Survey:
        """Read the corpus. A token budget is first turned into an amount of text, which takes a tokenizer."""
        if not self._max_tokens:
            return self._survey(None)
        if self._tokenizer is None:
            self._tokenizer = self.make_tokenizer(self._survey(_CHARACTERS_PER_TOKEN * self._max_tokens))
        try:
            engine = choose_engine(self._tokenizer, self._max_tokens, keeps_special=self._rules.keeps_special)
            size = self._size_within(self._max_tokens, engine)
        except Disagreement:
            size = self._size_within(self._max_tokens, REFERENCE)
        return self._survey(size)

    def make_tokenizer(self, survey: Survey) -> FastTokenizer:
        """The tokenizer that is already at hand, or else a new one, trained on the surveyed text."""
        if self._tokenizer is not None:
            return self._tokenizer
        if self._choice.kind == "chars":
            return self._customized(vocabularies.character_tokenizer(survey.alphabet | self.checks.alphabet))
        # Merges learnt from held-out text would make the validation score too good.
        training = (text for split, record in survey.documents() if split == "train" for text in texts(record))
        if self._like is not None:
            return self._customized(vocabularies.tokenizer_like(self._like, training, survey.bytes, self._workers))
        return self._customized(vocabularies.bpe_tokenizer(self._choice.size, training, survey.bytes, self._workers))

    def _survey(self, max_size: int | None) -> Survey:
        selection = replace(self._selection, max_size=max_size) if self._max_tokens else self._selection
        with_alphabet = self._choice.kind == "chars"
        with self.checks.surveying(with_alphabet) as observe:
            survey = survey_corpus(self._corpus, selection, self._val_fraction, self._val_count, with_alphabet, observe)
        if survey.token_file and self.pretrained is None:
            raise InputError(
                f"{survey.token_file} holds ids already. Give the tokenizer that made them, by its Hugging Face name "
                "or folder, such as --tokenizer openai-community/gpt2."
            )
        return survey

    def _size_within(self, max_tokens: int, engine: str) -> int | None:
        kept = FilteredCorpus(self._corpus, self._selection)
        documents = (Document(split, record) for split, record, *_ in kept if split == "train")
        with tokenizer_threads(1):
            return size_within(max_tokens, documents, Encoder(self._tokenizer, engine, self._rules))
