"""The `model:` keys of a tokenizer swap. Recipes are checked against them before torch is imported."""

from dataclasses import dataclass, fields
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

Method = Literal["random", "mean", "zipf", "heuristic", "focus", "wechsel", "extend"]


@dataclass(frozen=True, kw_only=True)
class VectorTraining:
    """How fastText vectors are trained, where no file gives them."""

    dim: PositiveInt = 300
    epochs: PositiveInt = 3
    min_count: PositiveInt = 10
    max_tokens: PositiveInt | None = None

    def _refuse_training_keys(self, because: str) -> None:
        for field in fields(VectorTraining):
            if getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} is for training vectors, but {because}. Remove it.")


@dataclass(frozen=True, kw_only=True)
class Focus(VectorTraining):
    """FOCUS: copy the tokens that both vocabularies have, and mix each other token from the most similar of those.

    Args:
        dim: The width of the fastText vectors that are trained on the training shards.
        epochs: Passes over the shards.
        min_count: A token that occurs less often gets no vector, and its row is drawn.
        max_tokens: Train on only the first so many tokens of the shards.
        token_vectors: Instead of training, a fastText `.bin` model of text written as the new tokenizer's tokens.
        word_vectors: Instead of training, a fastText `.bin` model of words, which is applied to each decoded token.
        match_exact: Tokens with the same text and word-start mark count as one.
        match_symbols: Digits, punctuation and whitespace count as one even if their word-start marks differ.
    """

    token_vectors: str | None = None
    word_vectors: str | None = None
    match_exact: bool = True
    match_symbols: bool = False

    def __post_init__(self) -> None:
        if self.token_vectors and self.word_vectors:
            raise ValueError("token_vectors and word_vectors both give the auxiliary vectors. Remove one.")
        if self.token_vectors or self.word_vectors:
            self._refuse_training_keys("a file gives them")
        if not (self.match_exact or self.match_symbols):
            raise ValueError("With match_exact and match_symbols both off, no token can be copied. Turn one on.")


@dataclass(frozen=True, kw_only=True)
class Wechsel(VectorTraining):
    """WECHSEL: align word vectors of the two languages, and mix each token from the nearest tokens of the old one.

    Args:
        dim: The width of the fastText vectors that are trained.
        epochs: Passes over each corpus.
        min_count: A word that occurs less often is left out of training.
        max_tokens: Train on only the first so many words of each corpus.
        dictionary: A UTF-8 file with two words a line: one of the model's language, then its translation.
        source_vectors: A fastText `.bin` model of the model's language.
        source_corpus: Instead, a UTF-8 text file in that language to train one on. Only the old tokens that it has
            as words are then mixed.
        target_vectors: A fastText `.bin` model of the new language. By default one is trained on the training shards.
        target_corpus: A UTF-8 text file to train it on instead of the shards.
        neighbours: How many old tokens make up a new one.
        temperature: Their weights are softmax(cosine / `temperature`).
    """

    dictionary: str
    source_vectors: str | None = None
    source_corpus: str | None = None
    target_vectors: str | None = None
    target_corpus: str | None = None
    neighbours: PositiveInt = 10
    temperature: PositiveFloat = 0.1

    def __post_init__(self) -> None:
        if bool(self.source_vectors) == bool(self.source_corpus):
            raise ValueError("Give the model's language as source_vectors or as source_corpus: one of the two.")
        if self.target_vectors and self.target_corpus:
            raise ValueError("target_vectors and target_corpus both give the new language. Remove one.")
        if self.source_vectors and self.target_vectors:
            self._refuse_training_keys("files give those of both languages")
