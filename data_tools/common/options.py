"""The converter's flags, apart from those for reading files, which are in `inputs/options.py`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from os import PathLike

from data_tools.common.errors import InputError
from data_tools.common.flags import check_choices, count, flag, flag_name

DEFAULT_VAL_FRACTION = 0.05
SEQ_LENS = range(2, 2**22 + 1)  # a row must hold something to predict, and fit in a shard
# Those that the `tokenizer` command has too.
TOKENIZER_FLAGS = (
    "out",
    "tokenizer",
    "tokenizer_like",
    "workers",
    "overwrite",
    "bos",
    "chat_template",
    "special_tokens",
)


@dataclass(frozen=True)
class ConvertOptions:
    """Each field is both a command-line argument and an argument of `convert`."""

    inputs: Sequence[str]
    out: str = flag("DIR|URL", "a folder, or a URL such as s3://bucket/prefix", MISSING)
    _: KW_ONLY
    tokenizer: str | None = flag("T", "a Hugging Face name or folder, bytes, chars, or bpe:N (N tokens, trained here)")
    tokenizer_like: str | None = flag("NAME", "instead, train a tokenizer of the same kind and size as this model's")
    seq_len: int = flag("N", "tokens in a row", MISSING, type=int)
    val_fraction: float | None = flag("F", "share held out for validation; 0 for none (default: 0.05)", type=float)
    val_count: int | None = flag("N", "with --label-field: hold out this many rows instead", type=count)
    val: Sequence[str] | None = flag("INPUT", "validate on these instead", nargs="+", action="extend")
    test: Sequence[str] | None = flag("INPUT", "make a test split of these", nargs="+", action="extend")
    max_documents: int | None = flag("N", "stop reading the training input after N documents", type=count)
    max_tokens: int | None = flag("N", "stop reading it after N tokens, such as 300M or 2.5B", type=count)
    dedup: bool = flag(None, "keep only the first of identical documents in a split", False)
    min_length: int = flag("N", "leave out documents of fewer than N characters", 0, type=count)
    workers: int | None = flag("N", "processes that do the work (default: one for each core)", type=int)
    scheduler: str | None = flag("ADDRESS", "work on this Dask cluster instead, such as tcp://HOST:8786")
    overwrite: bool = flag(None, "replace the earlier result; other files in --out stay", False)
    bos: str = flag(
        None,
        "begin each document with a BOS (auto: if the tokenizer does)",
        "auto",
        choices=("auto", "always", "never"),
    )
    chat_template: str | None = flag("FILE|chatml", "a Jinja chat template, in place of any that the tokenizer has")
    special_tokens: Sequence[str] | None = flag("T", "add these to the tokenizer", nargs="+", action="extend")
    keep_special_tokens: bool = flag(None, "a special token that a text spells out becomes that token", False)
    pair_format: str = flag(
        None,
        "put pairs through the chat template (auto: instructions and questions)",
        "auto",
        choices=("auto", "chat", "plain"),
    )
    too_long: str | None = flag(
        None, "for a dialogue that is longer than a row (default: drop)", choices=("drop", "truncate", "split")
    )
    no_packing: bool = flag(None, "give each dialogue a row of its own", False)
    filter: Sequence[str] | None = flag(
        "FILTER",
        "gopher, repetition, c4 or fineweb, with any thresholds, as in gopher:min_words=20; or a Python file",
        nargs="+",
        action="extend",
    )
    near_dedup: bool = flag(None, "keep only the first of similar documents, by MinHash", False)
    decontaminate: Sequence[str] | None = flag(
        "FILE", "leave out documents that hold an item of these benchmarks, texts or shards", nargs="+", action="extend"
    )
    rejects: str | None = flag("FILE", "write the documents that are left out here, as JSONL")

    def __post_init__(self) -> None:
        if self.seq_len not in SEQ_LENS:
            raise self._out_of_range("seq_len", f"{SEQ_LENS[0]} to {SEQ_LENS[-1]}, such as 256")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise self._out_of_range("val_fraction", "0 or more and under 1: 0.05 is 5%")
        for name, least in {"workers": 1, "max_documents": 1, "max_tokens": 1, "val_count": 1, "min_length": 0}.items():
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise self._out_of_range(name, f"{least} or more")
        check_choices(self)
        if isinstance(self.special_tokens, str) or any(len(token.strip()) < 2 for token in self.special_tokens or ()):
            raise InputError("--special-tokens takes a list of tokens of two characters or more, such as '<|tool|>'.")
        for name in ("val", "test", "filter", "decontaminate"):
            if isinstance(given := getattr(self, name), str | PathLike):
                raise InputError(f"`{name}` takes a list. Write {name}=[{str(given)!r}].")
        if not self.inputs or isinstance(self.inputs, str):
            raise InputError("There is no list of inputs. Give at least one file or folder.")
        if (self.tokenizer is None) == (self.tokenizer_like is None):
            raise InputError("Give one of --tokenizer and --tokenizer-like.")
        if self.workers and self.scheduler:
            raise InputError("--workers and --scheduler both say where to work. Give one of them.")

    def _out_of_range(self, name: str, allowed: str) -> InputError:
        return InputError(f"{flag_name(name)} {getattr(self, name)} is out of range. Give {allowed}.")
