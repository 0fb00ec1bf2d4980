"""`generate --input` and `chat`, against transformers."""

import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_lm.cli import main
from tests import bases
from tests.chats import TOOLS, assistant, save_tokenizer, user, write_rows

GREEDY = ["--temperature", "0", "--max-new-tokens", "8"]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    save_tokenizer(folder / "tokenizer")
    bases.write_base(folder / "model", "llama", folder, max_position_embeddings=256)
    plain = AutoModelForCausalLM.from_pretrained(folder / "model")
    letters = AutoTokenizer.from_pretrained(folder / "model").encode("abcdefghijklmnopqrstuvwxyz")
    plain.lm_head.weight.data[letters] *= 20  # so that it writes text
    plain.save_pretrained(folder / "model")
    return str(folder / "model")


def greedy(model, prompt, **variables):
    tokenizer = AutoTokenizer.from_pretrained(model)
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **variables)
    ids = torch.tensor([tokenizer.encode(prompt)])
    written = AutoModelForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(written[0, ids.size(1) :])


def answered(model, rows, *flags):
    given = rows if isinstance(rows, str) else write_rows(Path("in.jsonl"), rows)
    assert main(["generate", model, "--input", given, "--out", "out.jsonl", *flags]) == 0
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_each_row_comes_back_with_its_completion(model, capsys):
    rows = [
        {"id": 1, "prompt": "Once upon"},
        {"messages": [user("Hi"), assistant("Yes?"), user("Tide?")], "tools": TOOLS, "system": "Be brief."},
        {"prompt": [user("Hi")], "completion": "given"},
        {"messages": [user("Hi"), assistant("given")]},
    ]
    texts = [greedy(model, "Once upon"), greedy(model, [SYSTEM, *rows[1]["messages"]], tools=TOOLS)]
    texts += 2 * [greedy(model, [user("Hi")])]
    found = answered(model, rows, *GREEDY)
    rows[2]["input_completion"] = "given"
    assert found == [row | {"completion": text} for row, text in zip(rows, texts, strict=True)]
    notes = capsys.readouterr().err
    assert "end with an answer" in notes
    assert "cut off" in notes
    assert answered(model, [{"prompt": "Hi"}], *GREEDY, "--chat")[0]["completion"] == texts[2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", '\ufeff{"Prompt": "a"}\r\n\r\n{"Prompt": "b c"}'),
        ("in.json", '[{"prompt": "a"},\n {"prompt": "b c"}]'),
        ("in.csv", "id;prompt\r\n1;a\r\n2;b c\r\n"),
        ("in.txt", "a\r\n\r\nb c\r\n"),
        ("prompts", "a\nb c"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_completions(model, name, content):
    Path(name).write_bytes(content.encode())
    assert [row["completion"] for row in answered(model, name, *GREEDY)] == [greedy(model, "a"), greedy(model, "b c")]


def test_samples_follow_the_seed_and_not_the_batch(model):
    rows, flags = [{"prompt": "a" * n} for n in (1, 9, 9, 4)], ["--seed", "3", "--count", "2", "--temperature", "9"]
    together = answered(model, rows, *flags, "--max-new-tokens", "8")
    assert len({row["completion"] for row in together}) == 8
    assert answered(model, rows, *flags, "--max-new-tokens", "8", "--batch-size", "3") == together


def test_a_stop_string_ends_the_text_in_a_file_and_alone(model, capsys):
    whole = greedy(model, "Once")
    stop = ["--stop", "\\n\\n", "--stop", whole[3:5]]
    assert answered(model, [{"prompt": "Once"}], *GREEDY, *stop)[0]["completion"] == whole.partition(whole[3:5])[0]
    capsys.readouterr()
    main(["generate", model, "--prompt", "Once", *GREEDY, *stop])
    assert capsys.readouterr().out == f"Once{whole.partition(whole[3:5])[0]}\n"


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"prompt": "a"}, {"text": "b"}], [], "line 2: it has neither"),
        ([{"prompt": None}], [], "null"),
        ([{"messages": []}], [], "no message"),
        ([], [], "no prompts"),
        ([{"prompt": "a"}], ["--out", "in.jsonl"], "is the input"),
        ([{"prompt": "a"}], ["--out", "out.csv"], "JSONL"),
        ([{"prompt": "a"}], ["--prompt", "b"], "neither --prompt"),
        ([{"prompt": "a"}], ["--count", "2", "--temperature", "0"], "the same"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(rows, flags, message, capsys):
    assert main(["generate", "absent", "--input", write_rows(Path("in.jsonl"), rows), "--out", "o.jsonl", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_model_without_a_template_refuses_chats(base, capsys):
    rows = write_rows(Path("in.jsonl"), [{"prompt": "a"}, {"messages": [user("Hi")]}])
    assert main(["generate", base("llama"), "--input", rows, "--out", "out.jsonl"]) == 2
    assert "line 2: the model has no chat template" in capsys.readouterr().err
    assert main(["chat", base("llama")]) == 2


def test_chat_keeps_the_history_until_it_is_cleared_or_too_long(model, monkeypatch, capsys):
    long = "z" * 190
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n\nTwo\\\nlines\n/clear\nHi\n{long}\n/exit\nunread\n"))
    assert main(["chat", model, "--system", "Be brief.", *GREEDY]) == 0
    first = greedy(model, [SYSTEM, user("Hi")])
    second = greedy(model, [SYSTEM, user("Hi"), assistant(first), user("Two\nlines")])
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [first, second, first, greedy(model, [SYSTEM, user(long)])]
    assert printed.err.count("earliest messages") == 1


@pytest.mark.faults
def test_chat_on_a_terminal_edits_and_recalls_lines(model):
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("composer-lm"), "chat", model, *GREEDY]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL) as process:
        os.close(theirs)
        shown = b""
        for number, keys in enumerate([b"i\x01H\r", b"/clear\r", b"\x10\x10\r", b"\x04"], 1):  # Ctrl-A, Ctrl-P, Ctrl-D
            while shown.count(b"> ") < number:
                shown += os.read(ours, 1024)
            os.write(ours, keys)
        assert process.wait(60) == 0
    os.close(ours)
    assert shown.decode().count(greedy(model, [user("Hi")])) == 2
