"""Turns rows into records, by finding the columns that hold the text, the pair or the chat."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from data_tools.common.errors import InputError, Unusable, did_you_mean
from data_tools.common.records import Labelled, Record
from data_tools.inputs.dialogue_rows import COMPANIONS, ChatPairs, DialogueReader
from data_tools.inputs.labels import TEXT_PAIRS, label_of
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.preference_rows import ANSWERS, PROMPTS, PreferenceReader
from data_tools.inputs.rows import BadRecord, Row
from data_tools.inputs.values import FieldUse, Values, normalized, text_of

_TEXTS = ["text", "content", "body", "document", "article", "story", "sentence"]
_PAIRS = [
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "response"),
    ("instruction", "output"),
    ("question", "answer"),
    ("input", "output"),
]
# These count only in a row that has none of the others.
_RARER_PAIRS = [("question", "response"), ("query", "response")]
_RARER_PAIRS += [(asks, "chosen") for asks in ("prompt", "instruction", "question")]
_CHATS = ["messages", "conversations", "conversation"]

RowToRecord = Callable[[Values], Record]


@dataclass(frozen=True)
class RowReading:
    """How rows are read, beyond what the flags say: this depends on the tokenizer, and on earlier shards."""

    chat_pairs: ChatPairs = "none"
    use: FieldUse = field(default_factory=FieldUse)
    finds_preferences: bool = False  # whether a row with a chosen and a rejected answer is read as that


def records_of(
    rows: Iterable[Row | BadRecord], name: str, options: ReadOptions, reading: RowReading | None = None
) -> Iterator[Record | BadRecord]:
    """A record for each row of a file."""
    return (record for _, record in placed_records(rows, name, options, reading or RowReading()))


def placed_records(
    rows: Iterable[Row | BadRecord],
    name: str,
    options: ReadOptions,
    reading: RowReading,
    whole_file: Iterable[Row | BadRecord] = (),
) -> Iterator[tuple[str, Record | BadRecord]]:
    """Each row's place and record. The file's first usable row, which need not be among them, decides the columns."""
    usable = (row for row in whole_file if not isinstance(row, BadRecord))
    choices = (_choose_columns(values, options, reading, f"{name}, {place}") for place, values in usable)
    read = next(filter(None, choices), None)
    unmatched = None
    for row in rows:
        if isinstance(row, BadRecord):
            yield row.place, row
            continue
        place, values = row
        reading.use.see(values)
        read = read or _choose_columns(values, options, reading, f"{name}, {place}")
        if read is None:
            cause, fix = no_such_columns(values, options)
            unmatched = unmatched or InputError(f"{name}, {place}: {cause}. {fix}.")
            yield place, BadRecord(place, cause, fix)
            continue
        try:
            record = read(values)
            if options.label_field:
                record = _labelled(record, options.label_field, values, f"{name}, {place}")
        except Unusable as error:
            yield place, BadRecord(place, error.cause, error.fix)
        except RecursionError:
            yield place, BadRecord(place, "it nests too deeply")
        else:
            yield place, record
    if unmatched and read is None:  # a wrong flag, which --skip-bad must not hide
        raise unmatched


def useful_columns(names: Iterable[str], options: ReadOptions, of_pairs: bool = False) -> list[str]:
    """The columns that a record could be made from."""
    pairs = [
        *_PAIRS,
        *_RARER_PAIRS,
        *(() if options.label_field else ANSWERS),
        *(TEXT_PAIRS if options.label_field or of_pairs else ()),
    ]
    known = _named(options) or [*_TEXTS, *_CHATS, "context", *(name for pair in pairs for name in pair)]
    wanted = set(map(normalized, known))
    useful = [name for name in names if normalized(name) in wanted]
    if not options.label_field:
        return useful
    labels = [name for name in names if normalized(name) == normalized(options.label_field)]
    return list(dict.fromkeys([*useful, *labels] if useful else names if labels else []))


def columns_to_load(names: list[str], options: ReadOptions) -> list[str]:
    """The columns that may be needed, as others can be large. If none is useful, all, for the error to list."""
    useful = useful_columns(names, options)
    is_text = options.text_field or options.label_field or all(normalized(name) in _TEXTS for name in useful)
    companions = () if is_text else (*COMPANIONS, "chosen")
    return [name for name in names if not useful or name in useful or normalized(name) in companions]


def no_such_columns(names: Iterable[str], options: ReadOptions) -> tuple[str, str]:
    """The cause and the fix, for a message about a row that has no usable column."""
    names = [name[:40] for name in names]
    for wanted in filter(None, [options.label_field, *_named(options)]):
        if normalized(wanted) not in map(normalized, names):
            return f"it has no field '{wanted}'", f"{did_you_mean(wanted, names)} Correct the flag"
    return (
        f"no field is known to hold the text, among {', '.join(map(repr, names[:20])) or 'none'}",
        "Name it with --text-field, --messages-field, or --prompt-field and --response-field",
    )


def text_columns(values: Values, options: ReadOptions, where: str, of_pairs: bool) -> list[str]:
    """The column that holds a row's text, or the two that hold its pair of texts. Empty if it has no such thing."""
    column = partial(_column, values, options, where)
    if options.text_field:
        names = [column(name) for name in _named(options)]
        return [] if None in names else list(filter(None, names))
    if of_pairs:
        return next((list(filter(None, names)) for pair in TEXT_PAIRS if all(names := list(map(column, pair)))), [])
    return list(filter(None, map(column, ["text"] if column("text") else _TEXTS)))


def _named(options: ReadOptions) -> list[str]:
    names = [options.text_field, options.text_pair_field, options.prompt_field, options.response_field]
    return [name for name in (*names, options.rejected_field, options.messages_field) if name]


def _column(values: Values, options: ReadOptions, where: str, wanted: str) -> str | None:
    if wanted in values and _named(options):
        return wanted
    found = [name for name in values if normalized(name) == normalized(wanted)]
    if len(found) > 1:
        raise InputError(f"{where}: {found[0]!r} and {found[1]!r} are alike. Name one, as with --text-field.")
    return found[0] if found else None


def _choose_columns(values: Values, options: ReadOptions, reading: RowReading, where: str) -> RowToRecord | None:
    if options.label_field:
        if not (label := _column(values, options, where, options.label_field)):
            return None
        reading.use.read(label)
        values = {name: value for name, value in values.items() if name != label}
    dialogues = DialogueReader(reading.use, reading.chat_pairs)
    ways = _ways_to_read(values, options, dialogues, where)
    finds_preferences = reading.finds_preferences and not (options.label_field or _named(options))
    preference = _as_preference(values, options, PreferenceReader(dialogues), where) if finds_preferences else None
    others = [flags for flags, way in ways.items() if flags and preference and way.args[-1] not in preference.args]
    if preference and (not others or _can_read(preference, values)):
        for flags in others:
            reading.use.warn(f"The rows are read as preference pairs. To fine-tune on them instead, give {flags}.")
        ways = {"": preference}
    if len(ways) > 1:
        raise InputError(f"{where}: there is more than one way to read the row. Choose {' or '.join(ways)}.")
    for way in ways.values():
        reading.use.read(*way.args)
        return way
    return None


def _can_read(way: partial, values: Values) -> bool:
    try:
        way(values)
    except Unusable:
        return False
    return True


def _as_preference(values: Values, options: ReadOptions, reader: PreferenceReader, where: str) -> partial | None:
    column = partial(_column, values, options, where)
    for chosen, rejected in (map(column, names) for names in ANSWERS):
        if chosen and rejected and not any(isinstance(values[name], int | float) for name in (chosen, rejected)):
            prompt = next(filter(None, map(column, PROMPTS)), None)
            if prompt is None or (normalized(prompt) in _CHATS and values[prompt] == values[chosen]):
                return partial(reader.whole, chosen, rejected)
            return partial(reader.with_prompt, prompt, chosen, rejected)
    return None


def _ways_to_read(values: Values, options: ReadOptions, dialogues: DialogueReader, where: str) -> dict[str, partial]:
    """Each possible reader of a row, by the flags that would choose it. Its `args` are the columns that it reads."""
    column = partial(_column, values, options, where)
    if named := _named(options):
        columns = [column(name) for name in named]
        read: Callable[..., Record] = dialogues.chat if options.messages_field else dialogues.pair
        if options.rejected_field:
            read = PreferenceReader(dialogues).with_prompt
        if options.text_field:
            read = _two_texts if options.text_pair_field else text_of
        return {} if None in columns else {"": partial(read, *columns)}
    if options.label_field and (both := text_columns(values, options, where, of_pairs=True)):
        return {"": partial(_two_texts, both[0], both[1])}

    def pairs(candidates: list[tuple[str, str]]) -> dict[str, partial]:
        found = [(column(asks), column(answers)) for asks, answers in candidates]
        return {
            f"--prompt-field {prompt!r} --response-field {response!r}": partial(dialogues.pair, prompt, response)
            for prompt, response in found
            if prompt and response and not (normalized(prompt) == "input" and column("instruction"))
        }

    def chats(names: list[str]) -> dict[str, partial]:
        found = filter(None, map(column, names))
        return {f"--messages-field {name!r}": partial(dialogues.chat, name) for name in found}

    texts = {f"--text-field {name!r}": partial(text_of, name) for name in text_columns(values, options, where, False)}
    if ways := texts | chats(_CHATS) | pairs(_PAIRS) or pairs(_RARER_PAIRS):
        return ways
    if isinstance(values.get(column("chosen") or ""), list):
        return chats(["chosen"])
    strings = [name for name, value in values.items() if isinstance(value, str)]
    # Under --skip-bad, a guess from one odd row would have every other row skipped.
    is_plain = len(strings) == 1 and not options.skip_bad and not any(isinstance(v, list) for v in values.values())
    return {"": partial(text_of, strings[0])} if is_plain else {}


def _two_texts(first: str, second: str, values: Values) -> Labelled:
    return Labelled(text_of(first, values), "", second_text=text_of(second, values))


def _labelled(text: Record, name: str, values: Values, where: str) -> Labelled:
    if isinstance(text, Labelled):
        return Labelled(text.text, label_of(name, values), where, second_text=text.second_text)
    if not isinstance(text, str):
        fix = "Name its text with --text-field, and any second text with --text-pair-field"
        raise Unusable("it is a pair or a chat, which takes no label", fix)
    return Labelled(text, label_of(name, values), where)
