"""Converting pairs and chats, in the shapes that they are published in."""

import csv
import io
import json

import pyarrow.parquet as pq
import pytest
from pyarrow.json import read_json

from data_tools.common.errors import InputError
from tests.chats import CALL, TOOLS, assistant, chat_tokenizer, save_tokenizer, user
from tests.data_tools.converting import mask_reader

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
HELLO = [user("Hi"), assistant("Hello")]
TIDE = [user("Tide?"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "3 m"}, assistant("High.")]
CALLED = f"<call>{json.dumps(CALL['function'])}</call>"
AS_OPENAI = {"type": "function", "function": {"name": "tide", "arguments": '{"port":"Oban"}'}}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def parts(message):
    return message | {"content": [{"type": "text", "text": part} for part in message["content"].partition("l")]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def masks(tokenizer, tmp_path, out):
    return mask_reader(tmp_path / "chats.jsonl", out, tokenizer=tokenizer, seq_len=400)


SHAPES = {
    "content in parts": ({"messages": list(map(parts, HELLO))}, HELLO, ["Hello"]),
    "system column": ({"messages": HELLO, "system": "Be brief."}, [SYSTEM, *HELLO], ["Hello"]),
    "openai": (
        {"messages": [TIDE[0], assistant(None, tool_calls=[AS_OPENAI]), *TIDE[2:]], "tools": TOOLS},
        TIDE,
        [CALLED, "High."],
    ),
    "older openai": (
        {
            "messages": [
                TIDE[0],
                {"role": "assistant", "function_call": AS_OPENAI["function"]},
                TIDE[2] | {"role": "function"},
                TIDE[3],
            ],
            "functions": [TOOLS[0]["function"]],
        },
        TIDE,
        [CALLED, "High."],
    ),
    "llama-factory": (
        {
            "conversations": sharegpt(
                ("human", "Tide?"),
                ("function_call", json.dumps(CALL["function"])),
                ("observation", "3 m"),
                ("gpt", "High."),
            ),
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        TIDE,
        [CALLED, "High."],
    ),
    "alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        [SYSTEM, *HELLO, user("Add.\n\n1, 2"), assistant("3")],
        ["Hello", "3"],
    ),
    "question": ({"question": "Hi", "answer": "Hello"}, HELLO, ["Hello"]),
    "trl": (
        {"prompt": [*HELLO, user("?")], "completion": [assistant("!")]},
        [*HELLO, user("?"), assistant("!")],
        ["!"],
    ),
    "preference without its rejected answer": (
        {"conversations": sharegpt(("human", "Hi")), "chosen": sharegpt(("gpt", "Hello"))[0]},
        HELLO,
        ["Hello"],
    ),
    "preference that repeats its prompt": ({"prompt": "Hi", "chosen": HELLO}, HELLO, ["Hello"]),
    "weights": (
        {"messages": [user("Hi"), assistant("No", weight=0), user("Hi"), assistant("Hello", weight=1)]},
        [user("Hi"), assistant("No"), *HELLO],
        ["Hello"],
    ),
    "reasoning": (
        {"messages": [user("Hi"), assistant("Hello", reasoning_content="Hm.")], "label": True},
        [user("Hi"), assistant("Hello", reasoning_content="Hm.")],
        ["<think>Hm.</think>Hello"],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_published_shape_gives_the_templates_text(masks, shape):
    row, messages, answers = SHAPES[shape]
    text = chat_tokenizer().apply_chat_template(messages, tools=TOOLS if messages == TIDE else None, tokenize=False)
    assert masks([row]) == [{"text": text, "targets": [answer + END for answer in answers]}]


def test_tables_give_what_json_lines_do(masks, tmp_path):
    other = {"type": "function", "function": {"name": "wind", "arguments": {"hour": 3}}}
    rows = [
        {"messages": TIDE, "tools": TOOLS, "system": None, "label": True},
        {
            "messages": [user("Wind?"), assistant("", tool_calls=[other])],
            "tools": None,
            "system": "Hush.",
            "label": True,
        },
        {"messages": HELLO, "tools": None, "system": None, "label": False},
    ]
    lines = io.BytesIO("\n".join(map(json.dumps, rows)).encode())
    pq.write_table(read_json(lines), tmp_path / "a.parquet")  # an older `from_pylist` sorts the keys
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
        csv.writer(file).writerows([rows[0], *cells])
    expected = masks(rows)
    assert len(expected) == 2
    for name in ("a.parquet", "a.csv"):
        assert masks(str(tmp_path / name), overwrite=True) == expected


def test_answers_that_are_marked_as_bad_are_left_out_and_counted(masks, notes):
    bad = [
        {"prompt": "2+2=", "completion": "5", "label": False},
        {"prompt": "2+2=", "completion": "3", "label": "False"},
    ]
    with pytest.raises(InputError, match="label: false"):
        masks(bad)
    assert masks([*bad, {"prompt": "2+2=", "completion": "4", "label": True}])[0]["targets"] == ["4<|endoftext|>"]
    assert masks.manifest.unwanted_dialogues == 2 and "`weight: 0`: 2" in notes.text


def test_a_zero_marks_an_answer_as_bad_unless_it_may_be_a_class(masks, notes):
    rows = [{"prompt": "2+2=", "completion": key, key: 0} for key in ("weight", "kto_tag", "label")]
    assert [found["targets"] for found in masks(rows)] == [["label<|endoftext|>"]]
    assert "'label' is 0 are learned" in notes.text
    chat = [user("Hi"), assistant("No", label=0), user("Hm"), assistant(None, refusal="I cannot.")]
    assert masks([{"messages": chat}], overwrite=True)[0]["targets"] == [f"I cannot.{END}"]


def test_an_answer_that_repeats_its_prompt_does_not_double_it(masks):
    assert masks([{"prompt": "Hi ", "chosen": HELLO}])[0]["text"].count("Hi") == 1
    with pytest.raises(InputError, match="lacks the prompt"):
        masks([{"prompt": "Ho", "chosen": HELLO}], overwrite=True)


def test_the_first_dialogue_and_the_unread_fields_are_shown(masks, notes):
    masks([{"id": 1, "messages": [user("Hi\x1b"), assistant("Hello")]}, {"messages": HELLO, "label": 3}])
    assert r"user\nHi\x1b<|im_end|>\n<|im_start|>assistant\n[[Hello<|im_end|>]]\n" in notes.text
    assert "Fields that were not read: 'id', 'label'\n" in notes.text


@pytest.mark.parametrize(
    ("columns", "pair_format", "is_chat"),
    [
        (("prompt", "completion"), "auto", False),
        (("prompt", "completion"), "chat", True),
        (("instruction", "output"), "auto", True),
        (("instruction", "output"), "plain", False),
    ],
)
def test_pair_format_says_which_pairs_are_chats(masks, columns, pair_format, is_chat):
    (row,) = masks([dict(zip(columns, ["Hi", "Hello"], strict=True))], pair_format=pair_format)
    assert row["text"] == (
        chat_tokenizer().apply_chat_template(HELLO, tokenize=False) if is_chat else "HiHello<|endoftext|>"
    )


LONG = [
    {"prompt": "a", "response": "b"},
    {"prompt": "c" * 5, "response": "d" * 9},
    {"prompt": "e" * 9, "response": "f"},
]


def test_a_dialogue_that_is_longer_than_a_row_is_dropped_or_truncated_and_counted(masks, notes):
    assert [row["text"] for row in masks(LONG, seq_len=8)] == ["ab<|endoftext|>"]
    assert masks.manifest.splits["train"].dropped == 2 and "2 of 3" in notes.text
    assert [row["targets"] for row in masks(LONG, seq_len=8, too_long="truncate", overwrite=True)][1:] == [["ddd"]]
    assert (masks.manifest.splits["train"].dropped, masks.manifest.splits["train"].truncated) == (1, 1)
    with pytest.raises(InputError, match=r"from 11 to 15. Raise --seq-len"):
        masks(LONG[1:], seq_len=8, overwrite=True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user([{"type": "image_url"}]), assistant("A cat.")], "type 'image_url'"),
        ([user("Hi"), assistant("Hello", weight=0.5)], "weight 0.5"),
        ([user("Hi"), assistant(None)], "'content' is null"),
        ([user("Hi"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])], "not a JSON mapping"),
        ([SYSTEM, *HELLO], "refuses the chat: no system"),
    ],
)
def test_a_bad_chat_is_refused_by_its_line_or_skipped(masks, tmp_path, out, messages, cause):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ raise_exception('no system') if messages[0].role == 'system' }}" + chat_tokenizer().chat_template
    )
    rows = [{"messages": HELLO}, {"messages": messages}]
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{cause}"):
        masks(rows, chat_template=str(template))
    assert not out.exists()
    assert len(masks(rows, chat_template=str(template), skip_bad=True)) == masks.manifest.bad_records == 1


@pytest.mark.parametrize("name", ["bytes", "chars", "bpe:300"])
def test_chatml_gives_any_tokenizer_its_tokens_and_a_place_for_tools(masks, name):
    (row,) = masks([{"messages": [SYSTEM, *TIDE], "tools": TOOLS}], tokenizer=name, chat_template="chatml")
    assert row["targets"] == [f"<tool_call>{json.dumps(CALL['function'])}</tool_call>{END}", f"High.{END}"]
    assert row["text"].startswith(f"<|im_start|>system\nBe brief.\n\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>{END}\n")


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": "a"}], {"too_long": "drop"}, "--too-long is for pairs and chats"),
        ([{"messages": HELLO}], {"pair_format": "plain"}, "only chats"),
        ([{"messages": HELLO}], {"tokenizer": "bytes"}, "--chat-template chatml"),
        ([{"messages": HELLO}], {"chat_template": "absent.jinja"}, "Cannot read the chat template"),
        ([{"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}], {}, "no variable of a template"),
    ],
)
def test_flags_and_fields_that_cannot_be_honoured_are_refused(masks, rows, flags, message):
    with pytest.raises(InputError, match=message):
        masks(rows, **flags)
