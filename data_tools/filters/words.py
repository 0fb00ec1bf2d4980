"""Cuts text into words and punctuation for the quality filters.

Their thresholds were set on the words of spaCy's English tokenizer, so this cuts where that does, in the usual cases.
"""

import re
import string
from functools import lru_cache
from itertools import chain, pairwise

SENTENCE_ENDS = tuple(".!?。！？．؟۔।॥։።‼‽")
PUNCTUATION = string.punctuation + "".join(SENTENCE_ENDS) + "“”„‘’«»—–…、，；：（）「」《》【】´"

_SYMBOLS = "©®°™\u2300-\u23ff\u2500-\u27bf\U0001f000-\U0001faff"  # boxes, shapes and emoji
_EDGE = rf"""][(){{}}<>,:;!?¿¡_#*&…·'"`´“”„‘’«»—–。、，；：！？（）「」《》【】{_SYMBOLS}"""
_LETTER = r"[^\W\d_]"
_OPENING = re.compile(rf"[{_EDGE}§%=$£€¥]|\.{{2,}}|\+(?!\d)")
_CLOSING = re.compile(
    rf"""( [{_EDGE}] | \.{{2,}} | (?<={_LETTER}) (n['’]t | ['’](ll|re|ve|d|m)) | ['’][sS]
         | (?<=\d) ([%+$£€¥] | [KMGT]B? | [ckmn]?m | [km]?g) | (?<=[{_EDGE}%+\-\da-zß-ÿ])\. | (?<=[A-Z]{{2}})\. )\Z""",
    re.VERBOSE,
)
_WITHIN = re.compile(
    rf"""( \.{{2,}} | […{_SYMBOLS}] | (?<=\d)[-+*^](?=[\d-]) | (?<=[a-z'"`”’])\.(?=[A-Z'"`“‘])
         | (?<={_LETTER}),(?={_LETTER}) | (?<=[^\W_]) (?:-{{1,3}}|[–—~:<>=/]) (?={_LETTER}) )""",
    re.VERBOSE,
)
_ADDRESS = re.compile(r"([\w+.-]+://)?([^@\s]+@)?([^\W_][\w-]{0,62}\.)+[a-z]{2,63}(:\d+)?([/?#].*)?")
_ABBREVIATION = re.compile(r"([a-z]|e\.g|i\.e|[ap]\.m|vs|Mrs?|Ms|Dr|Prof|St|Inc|Ltd|Corp|Co|Jr)\.")
_RUNS_KEPT = 2**18
_LONGEST = 200  # characters. A longer run without spaces is taken as one word


@lru_cache(maxsize=1)  # every filter asks for the same document's
def words_of(text: str) -> list[str]:
    return list(chain.from_iterable(map(_cuts.__getitem__, text.split())))


def count_sentences(line: str) -> int:
    words = (word for word in words_of(line) if word in SENTENCE_ENDS or word.strip(PUNCTUATION))
    return 1 + sum(first in SENTENCE_ENDS and second not in SENTENCE_ENDS for first, second in pairwise(words))


class _Cuts(dict[str, tuple[str, ...]]):
    """The words of each run of characters between spaces that has been met lately."""

    def __missing__(self, run: str) -> tuple[str, ...]:
        if len(run) > _LONGEST:
            return (run,)
        if len(self) >= _RUNS_KEPT:
            self.clear()
        return self.setdefault(run, (run,) if run.isalnum() and not run[0].isdigit() else _cut(run))


_cuts = _Cuts()


def _cut(run: str) -> tuple[str, ...]:
    before, after = [], []
    while opening := _OPENING.match(run):
        before.append(opening[0])
        run = run[opening.end() :]
    while (closing := _CLOSING.search(run, max(0, len(run.rstrip(".")) - 3))) and not _ABBREVIATION.fullmatch(run):
        after.append(closing[0])
        run = run[: closing.start()]
    inner = [run] if _ADDRESS.fullmatch(run) else _WITHIN.split(run)
    return (*before, *filter(None, inner), *reversed(after))
