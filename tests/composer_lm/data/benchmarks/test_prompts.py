"""Reading a benchmark's file, and the texts that its examples become."""

import gzip
import json
from pathlib import Path

import pytest

from composer_lm.data.benchmarks.prompts import read_benchmarks
from composer_lm.recipe.benchmarks import IclTask
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests.chats import write_rows

CHOICE = {"query": "Question: Why?\n", "choices": ["So.", "No"], "gold": 1}
NUMBERED = [{"context": f"c{n}", "continuation": f"w{n}", "category": "xy"[n % 2]} for n in range(12)]


def read(rows, **settings):
    file = rows if isinstance(rows, str) else write_rows(Path("task.jsonl"), rows)
    return read_benchmarks([IclTask(dataset_uri=file, **settings)])


def prompts(rows, **settings):
    return list(read(rows, **settings)[0].prompts())


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (CHOICE, {}, [("Question: Why?\nAnswer:", " So."), ("Question: Why?\nAnswer:", " No")]),
        (CHOICE, {"continuation_delimiter": "\nA: "}, [("Question: Why?\nA:", " So."), ("Question: Why?\nA:", " No")]),
        (CHOICE | {"query": "He ran "}, {}, [("He ran", " So."), ("He ran", " No")]),
        ({"context_options": ["A", "B"], "continuation": "won", "gold": 0}, {}, [("A", " won"), ("B", " won")]),
        ({"context": "x", "continuation": " y"}, {"prompt_string": "P ", "question_prelimiter": "Q"}, [("P Qx", " y")]),
        ({"sentence_good": "I am", "sentence_bad": "I is"}, {}, [("", " I is"), ("", " I am")]),
        ({"question": "2+2?", "answer": "Add.\n#### 4"}, {}, [("Question: 2+2?\nAnswer:", " Add.\n#### 4")]),
        ({"context": "x", "answer": 4, "chain_of_thought": "So"}, {"cot_delimiter": " = "}, [("x", " So = 4")]),
    ],
)
def test_each_kind_gives_its_contexts_and_continuations(row, settings, expected):
    assert prompts([row], **settings) == [expected]


def test_solved_examples_are_seeded_others_whatever_the_limit():
    found = prompts(NUMBERED, num_fewshot=3)
    for number, ((context, _),) in enumerate(found):
        *solved, own = context.split("\n")
        assert own == f"c{number}" and len(set(solved)) == 3
        assert set(solved) <= {f"c{n} w{n}" for n in range(12) if n != number}
    assert prompts(NUMBERED, num_fewshot=3, limit=2) == found[:2]
    assert prompts(NUMBERED, num_fewshot=3, fewshot_random_seed=1) != found
    ((context, _),) = prompts(NUMBERED, num_fewshot=5, has_categories=True)[0]
    assert set(context.split("\n")[:-1]) == {f"c{n} w{n}" for n in range(2, 12, 2)}
    assert [each.label for each in read(NUMBERED, num_fewshot=[0, 2])] == ["task/0-shot", "task/2-shot"]


def test_a_file_gives_the_same_however_it_is_saved_and_wherever_it_is(s3):
    line = json.dumps(CHOICE)
    saved = [
        f"\ufeff{line}\r\n\r\n".encode(),
        line.encode("utf-16"),
        gzip.compress(line.encode()),
        json.dumps([{"Query": CHOICE["query"], "choices": CHOICE["choices"], "gold": "1"}], indent=1).encode(),
    ]
    for data in saved:
        Store(f"{s3}/task.jsonl").write(data)
        assert read(f"{s3}/task.jsonl")[0].fingerprint == read([CHOICE])[0].fingerprint


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        (CHOICE | {"gold": 2}, "from 0 to 1"),
        (CHOICE | {"gold": -1}, "from 0 to 1"),
        (CHOICE | {"gold": True}, "from 0 to 1"),
        (CHOICE | {"choices": "a,b"}, "not a list"),
        (CHOICE | {"choices": ["a", " "]}, "is empty"),
        (CHOICE | {"choices": ["a", None]}, "not text"),
        (NUMBERED[0], "no 'query'"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(line, cause):
    Path("bad.jsonl").write_text(f"{json.dumps(CHOICE)}\n\n{line if isinstance(line, str) else json.dumps(line)}")
    with pytest.raises(InputError, match=f"bad.jsonl, line 3: .*{cause}"):
        read("bad.jsonl", limit=1)


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([], {}, "no examples"),
        ("absent.jsonl", {}, "no benchmark file"),
        ([{"text": "x"}], {}, "no kind of benchmark"),
        ([CHOICE], {"num_fewshot": 1}, "too few"),
        ([CHOICE], {"icl_task_type": "schema"}, "no 'continuation'"),
        ([CHOICE], {"do_normalization": False}, "Remove do_normalization"),
    ],
)
def test_a_task_that_cannot_be_scored_as_it_is_written_is_refused(rows, settings, cause):
    with pytest.raises(InputError, match=cause):
        read(rows, **settings)
