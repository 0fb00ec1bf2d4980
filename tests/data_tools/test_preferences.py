"""Converting preference pairs, in the shapes that they are published in."""

import csv
import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_tools.common.errors import Failure, InputError
from data_tools.output.inspection import describe, read_masks
from data_tools.output.journal import Journal
from data_tools.pipeline import convert
from tests.chats import assistant, chat_tokenizer, save_tokenizer, user, write_rows
from tests.data_tools.converting import mask_reader

END, EOS = "<|im_end|>", "<|endoftext|>"
ASKED = [user("Hi"), assistant("Yes?"), user("Tide?")]
SYSTEM = {"role": "system", "content": "Be brief."}
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Tide?\n\nAssistant:"


def sides(write):
    return {"chosen": write("High tide"), "rejected": write("High? No")}


def whole(text):
    return [*ASKED, assistant(text)]


CHATS = {
    "trl": ({"prompt": ASKED} | sides(lambda text: [assistant(text)]), ASKED),
    "trl without a prompt": (sides(whole), ASKED),
    "ultrafeedback": ({"prompt": "Tide?", "messages": whole("High tide"), "score": 3} | sides(whole), ASKED),
    "a prompt that is only the first question": ({"prompt": "Hi"} | sides(whole), ASKED),
    "llama-factory": (
        {"conversations": [{"from": "human", "value": "Tide?"}], "system": "Be brief."}
        | sides(lambda text: {"from": "gpt", "value": text}),
        [SYSTEM, ASKED[2]],
    ),
    "alpaca": (
        {"instruction": "Tide?", "input": "Oban", "output": "x", "history": [["Hi", "Yes?"]]} | sides(str),
        [*ASKED[:2], user("Tide?\n\nOban")],
    ),
    "orca": ({"System": "Be brief.", "Question": "Tide?"} | sides(str), [SYSTEM, ASKED[2]]),
    "hh": (sides(lambda text: f"{TRANSCRIPT} {text}"), ASKED),
    "hh, with a prompt": ({"prompt": TRANSCRIPT} | sides(" {}".format), ASKED),
    "argilla": ({"system": "Be brief.", "input": "Tide?"} | sides(str), [SYSTEM, ASKED[2]]),
    "context": ({"context": ASKED} | sides(assistant), ASKED),
    "answered already": ({"messages": [*ASKED, assistant("High tide")]} | sides(str), ASKED),
    "hh, trimmed": (sides(lambda text: f"{TRANSCRIPT} {text}".strip().replace("\n", "\r\n")), ASKED),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def masks(tokenizer, tmp_path, out):
    return mask_reader(tmp_path / "pairs.jsonl", out, tokenizer=tokenizer, seq_len=120)


def saved(row, kind, folder):
    file = folder / f"pairs.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    elif kind == "csv":
        with file.open("w", newline="", encoding="utf-8-sig") as table:
            csv.writer(table).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    else:
        file.write_text(json.dumps([row], indent=2))
    return str(file)


@pytest.mark.parametrize("kind", ["json", "csv", "parquet"])
@pytest.mark.parametrize(("row", "prompt"), CHATS.values(), ids=CHATS)
def test_only_the_last_answers_of_a_chat_are_scored(row, prompt, kind, masks, tmp_path):
    texts = sides(lambda text: chat_tokenizer().apply_chat_template([*prompt, assistant(text)], tokenize=False))
    expected = {"text": texts["chosen"], "targets": [f"High tide{END}"]}
    expected |= {"rejected": texts["rejected"], "rejected_targets": [f"High? No{END}"]}
    assert masks(saved(row, kind, tmp_path)) == [expected]
    assert (masks.manifest.kind, masks.manifest.format_version) == ("preference", 3)


@pytest.mark.parametrize(
    ("row", "flags", "prompt"),
    [
        ({"prompt": "The sky is"} | sides(" {}".format), {}, "The sky is"),
        (sides("The sky is {}".format), {}, "The sky is"),
        (sides(lambda text: f"{TRANSCRIPT} {text}"), {"tokenizer": "bytes"}, TRANSCRIPT),
        (
            {"q": "So", "a": " High tide", "b": " High? No"},
            {"prompt_field": "q", "response_field": "a", "rejected_field": "b"},
            "So",
        ),
    ],
)
def test_plain_texts_stay_plain(row, flags, prompt, masks):
    (found,) = masks([row], **flags)
    assert (found["text"], found["rejected"]) == (f"{prompt} High tide{EOS}", f"{prompt} High? No{EOS}")
    assert (found["targets"], found["rejected_targets"]) == ([f" High tide{EOS}"], [f" High? No{EOS}"])


def test_an_answer_that_speaks_for_the_human_stays_one_answer(masks):
    (found,) = masks([{"chosen": f"{TRANSCRIPT} No", "rejected": f"{TRANSCRIPT} So\n\nHuman: ?\n\nAssistant: !"}])
    assert found["rejected_targets"] == [f"So\n\nHuman: ?\n\nAssistant: !{END}"]


def test_equal_and_long_pairs_are_counted_and_left_out(masks, caplog):
    answers = [("a", "b"), ("a", "a"), ("a", "a\n"), ("a", "b" * 20), ("c" * 20, "c" * 21), ("a", "")]
    rows = [{"prompt": "Hi ", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    assert [row["rejected_targets"] for row in masks(rows, seq_len=10)] == [[f"b{EOS}"], [EOS]]
    assert (masks.manifest.equal_pairs, masks.manifest.splits["train"].dropped) == (2, 2)
    assert "are equal: 2" in caplog.text
    assert "equal answers: 2" in describe("", masks.manifest)
    assert masks(rows, seq_len=10, too_long="truncate", overwrite=True)[1]["rejected_targets"] == ["b" * 7]
    assert (masks.manifest.splits["train"].truncated, masks.manifest.splits["train"].dropped) == (1, 1)


def test_the_pairs_of_one_prompt_share_a_split(masks, out):
    rows = [{"prompt": f"{n // 3}: ", "chosen": f"a{n}", "rejected": "b"} for n in range(120)]
    train, val = masks(rows, val_fraction=0.3), list(read_masks(str(out), "val"))
    assert val
    assert not {row["rejected"] for row in train} & {row["rejected"] for row in val}


def test_reasoning_does_not_part_a_prompts_pairs_and_a_calls_arguments_tell_answers_apart(masks, out):
    def calling(number):
        return assistant("") | {
            "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": number}}}]
        }

    rows = [
        {"prompt": [user(str(n // 3))], "chosen": calling(n) | {"reasoning_content": str(n)}, "rejected": calling(-1)}
        for n in range(60)
    ]
    rows.append({"prompt": [user("0")], "chosen": calling(1), "rejected": calling(-1)})
    train = masks(rows, val_fraction=0.3, seq_len=400, chat_template="chatml")
    val = list(read_masks(str(out), "val"))
    assert val and len(train) + len(val) == len(rows)
    assert not {row["rejected"] for row in train} & {row["rejected"] for row in val}


def test_a_prompt_that_is_only_guessed_beside_other_columns_is_warned_of(masks, caplog):
    masks([{"task": "2+2?"} | sides("It is {}".format)])
    assert "If another column holds it" in caplog.text


@pytest.mark.parametrize(
    "answer", ['[{"value": "Paris"}]', '{"from": "Alice", "value": "30"}', '[\n {"role": "CEO", "content": "Al"}]']
)
def test_an_answer_in_json_that_is_no_message_stays_text(answer, masks):
    assert masks([{"prompt": "Extract: ", "response": answer}])[0]["targets"] == [answer + EOS]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"text": "Hello", "chosen": "yes", "rejected": "no"}, "text"),
        ({"prompt": "Hi ", "response": "Ho", "chosen": None, "rejected": None}, "dialogue"),
    ],
)
def test_columns_that_hold_no_preference_leave_a_row_what_it_is(row, kind, tmp_path, out):
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    assert convert([rows], str(out), tokenizer="bytes", seq_len=16, val_fraction=0).kind == kind


def test_named_columns_are_read_as_a_plain_pair(masks, caplog):
    row = {"instruction": "Hi", "output": "x"} | sides(str)
    masks([row])
    assert "--response-field 'output'" in caplog.text
    assert masks([row], prompt_field="instruction", response_field="output", overwrite=True)[0]["targets"] == [
        f"x{END}"
    ]
    assert masks.manifest.format_version == 2


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"chosen": "a", "rejected": "b"}, {}, "line 1: it has no prompt"),
        ({"asked": ASKED} | sides(assistant), {}, "has no prompt"),
        ({"messages": [*ASKED, assistant("Low")]} | sides(str), {}, "ends with an answer"),
        ({"prompt": "Hi", "chosen": "a", "rejected": None}, {}, "'rejected' is null"),
        ({"chosen": whole("a"), "rejected": [user("Ho"), assistant("b")]}, {}, "same prompt"),
        ({"chosen": whole("a"), "rejected": ASKED}, {}, "do not differ in an answer"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "a"}, {}, "are equal"),
        ({"prompt": "Hi"} | sides(str), {"too_long": "split"}, "cannot be split"),
        ({"prompt": "Hi"} | sides(str), {"rejected_field": "rejected"}, "--response-field"),
    ],
)
def test_a_bad_pair_is_refused(row, flags, message, masks):
    with pytest.raises(InputError, match=message):
        masks([row], **flags)


@patch("data_tools.output.shards.SHARD_BYTES", 1500)
@patch("data_tools.tokenizing.batches.PIECE_CHARACTERS", 100)
def test_a_resumed_conversion_keeps_every_pair_together(masks):
    rows = [{"prompt": f"{n} ", "chosen": "a" * (n % 13 + 1), "rejected": "b" * (n % 11)} for n in range(90)]
    record, calls = Journal.record, iter(range(3))

    def failing(*arguments):
        if next(calls, None) is None:
            raise OSError("disk full")
        record(*arguments)

    with patch.object(Journal, "record", failing), pytest.raises(Failure, match="resume"):
        masks(rows, seq_len=17)
    expected = [tuple(f"{row['prompt']}{row[side]}{EOS}" for side in ("chosen", "rejected")) for row in rows]
    assert [(row["text"], row["rejected"]) for row in masks(rows, seq_len=17)] == expected
    assert masks.manifest.splits["train"].rows == masks.manifest.splits["train"].documents == 90


def test_no_packing_gives_each_dialogue_a_row(masks):
    assert len(masks([{"prompt": "a ", "response": str(n)} for n in range(5)], no_packing=True)) == 5
    assert masks.manifest.splits["train"].rows == 5
