"""Generated tokens as text, which may end at a stop string."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from data_tools.common.errors import InputError

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # the rest of a character is still to come
_LEAD = 8  # tokens before a stretch that are decoded with it, as a first word alone would lose its space


class Decoder:
    """A text ends before a token of `ending_ids`, and before the first of the `stops` that it holds."""

    def __init__(self, tokenizer: Any, ending_ids: Collection[int] = (), stops: Sequence[str] = ()) -> None:
        if isinstance(stops, str) or "" in stops:
            raise InputError("A stop string is empty. Give some text for each, such as '\\n'.")
        self.tokenizer, self.ending_ids, self.stops = tokenizer, ending_ids, stops
        self._longest = max((len(stop.encode()) for stop in stops), default=0)

    def text(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """The text of the tokens that follow those `before`."""
        has_ending = bool(tokens) and tokens[-1] in self.ending_ids
        text = self._after(before, tokens[:-1] if has_ending else tokens)
        return text[: self._first_stop(text)]

    def has_stop(self, before: Sequence[int], tokens: Sequence[int]) -> bool:
        """Whether the last token completes a stop string."""
        if not self.stops:
            return False
        start = max(0, len(tokens) - self._longest)  # a token has at least one byte
        lead = [*before[-_LEAD:], *tokens[max(0, start - _LEAD) : start]]
        return self._first_stop(self._after(lead, tokens[start:])) is not None

    def stream(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """`text` in pieces as the tokens come. What may be the start of a stop string is held back."""
        lead, unshown, held = list(before[-_LEAD:]), [], ""
        for token in tokens:
            if token in self.ending_ids:
                break
            unshown.append(token)
            text = held + self._after(lead, unshown)
            if (stop := self._first_stop(text)) is not None:
                yield text[:stop]
                return
            if not text.endswith(_INCOMPLETE):
                starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self.stops))
                cut = next(starts, len(text))
                lead, unshown, held = [*lead, *unshown][-_LEAD:], [], text[cut:]
                yield text[:cut]
        yield held + self._after(lead, unshown)

    def _after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        lead = list(before[-_LEAD:])
        whole, start = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in ([*lead, *tokens], lead)
        )
        return whole[len(start if whole.startswith(start) else start.rstrip(_INCOMPLETE)) :]

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stops if stop in text), default=None)
