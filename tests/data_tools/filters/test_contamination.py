import json
import random
import zipfile

import pytest

from data_tools.common.errors import InputError
from data_tools.filters.contamination import Benchmarks
from data_tools.filters.contamination import TestText as Text
from data_tools.filters.curation import Curation
from tests.chats import write_rows
from tests.data_tools.converting import documents_in, prose, read_jsonl, run, write_jsonl

LONG = "Janet's ducks lay 16 eggs per day, and she eats three for breakfast every morning."
SHORT = "What is the capital of Peru?"
CLEAN = [
    prose(1),
    "Lima is a city.",
    "What is the capital of Chile?",
    "Janet's ducks lay 16 eggs per day, and she eats three.",
]
LEAKED = [f"{prose(2)} {LONG.upper()} {prose(3)}", "Quiz - what is the\ncapital of Perú. Lima."]


def holds_an_item(items, texts):
    benchmarks = Benchmarks({"b": [Text(item, True) for item in items]})
    return [reason is not None for reason in Curation(benchmarks=benchmarks).compare(texts, True)[0]]


@pytest.mark.parametrize("seed", range(10))
def test_a_match_is_13_words_or_a_whole_shorter_item(seed):
    draw = random.Random(seed)
    items, texts = (
        [" ".join(draw.choices("ab", k=draw.randint(least, 20))) for _ in range(count)]
        for least, count in ((7, 6), (1, 300))
    )
    stretches = [" ".join(item.split()[i : i + 13]) for item in items for i in range(max(1, len(item.split()) - 12))]
    assert holds_an_item(items, texts) == [any(stretch in text for stretch in stretches) for text in texts]


def test_a_tiny_item_matches_only_a_document_that_is_nothing_else():
    assert holds_an_item(["Thank you"], ["thank you!", "Thank you for the fish.", "..."]) == [True, False, False]


def test_a_match_takes_more_characters_in_a_script_without_spaces():
    item = "".join(map(chr, range(0x4E00, 0x4E40)))
    assert holds_an_item([item], [f"也{item[5:31]}也", item[5:30]]) == [True, False]


def save(tmp_path, form):
    rows = [{"id": "q1", "question": LONG, "answer": "18"}, {"id": "q2", "question": SHORT, "answer": "Lima"}]
    files = {
        "b.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "foundry.json": json.dumps(
            [{"query": f"Question: {row['question']}", "choices": ["Lima", "a city"]} for row in rows]
        ),
        "b.csv": f'Aufgabe;Antwort\r\n"{LONG}";18\r\n{SHORT};Lima\r\n',
        "headerless.tsv": f"{SHORT}\tLima\n{LONG}\t18\n",
        "mmlu.csv": f'{SHORT},Lima,Quito\n"{LONG}",context,response\n',
        "nested.json": json.dumps(
            {
                "examples": [
                    {"question": {"stem": row["question"], "choices": [{"text": "Lima is a city"}]}} for row in rows
                ]
            }
        ),
        "lines.txt": f"Test set\n\n{LONG}\n{SHORT}\n",
        "wrapped.txt": f"{LONG}\nLima is a\ncity.\n\n{SHORT}\n".replace("and ", "and\n"),
    }
    if form in files:
        (tmp_path / form).write_text(files[form], "utf-16" if form == "b.csv" else "utf-8", newline="")
    elif form == "b.zip":
        with zipfile.ZipFile(tmp_path / form, "w") as archive:
            archive.writestr("test.jsonl", files["b.jsonl"])
    else:
        test = str(write_jsonl(tmp_path / "t.jsonl", [LONG, SHORT]))
        run(
            write_jsonl(tmp_path / "a.jsonl", CLEAN if "/" in form else ["x"]),
            tmp_path / "shards",
            test=[test],
            val_fraction=0,
        )
    return str(tmp_path / form)


@pytest.mark.parametrize(
    "form",
    [
        "b.jsonl",
        "foundry.json",
        "b.csv",
        "headerless.tsv",
        "mmlu.csv",
        "nested.json",
        "lines.txt",
        "wrapped.txt",
        "b.zip",
        "shards",
        "shards/test",
    ],
)
def test_benchmark_files_text_and_shards_give_the_same_items(tmp_path, out, form):
    corpus, rejects = write_jsonl(tmp_path / "corpus.jsonl", CLEAN + LEAKED), tmp_path / "rejects.jsonl"
    run(corpus, out, decontaminate=[save(tmp_path, form)], val_fraction=0, rejects=rejects)
    assert documents_in(out, "train") == CLEAN
    assert {row["reason"] for row in read_jsonl(rejects)} == {f"decontaminate: {form.rpartition('/')[2]}"}


def test_chats_are_decontaminated_and_the_test_split_stays(tmp_path, out):
    rows = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]}
        for text in [*CLEAN, LONG]
    ]
    test = write_rows(tmp_path / "test.jsonl", rows[-1:])
    flags = {"chat_template": "chatml", "seq_len": 600, "test": [test], "val_fraction": 0}
    manifest = run(write_rows(tmp_path / "a.jsonl", rows), out, decontaminate=[test], **flags)
    assert ([split.documents for split in manifest.splits.values()], manifest.overlap) == ([len(CLEAN), 1], 0)


@pytest.mark.parametrize("labelled", [False, True])
def test_training_documents_that_are_held_out_too_are_counted_without_a_flag(tmp_path, out, notes, labelled):
    def write(name, texts):
        return write_rows(tmp_path / name, [{"text": text, "label": number % 2} for number, text in enumerate(texts)])

    held_out = {"val": [write("val.jsonl", ["x", "a"])], "test": [write("test.jsonl", ["b", "y"])]}
    manifest = run(write("a.jsonl", ["a", "b", "c", "a"]), out, label_field="label" if labelled else None, **held_out)
    assert (manifest.overlap, manifest.splits["train"].documents) == (3, 4)
    assert "in --val or --test too: 3" in notes.text


@pytest.mark.parametrize(("content", "message"), [(None, "does not exist"), ("", "holds no words"), ("{", "line 1")])
def test_a_benchmark_that_cannot_be_used_is_refused(corpus, tmp_path, out, content, message):
    if content is not None:
        (tmp_path / "b.jsonl").write_text(content)
    with pytest.raises(InputError, match=f"--decontaminate.*{message}"):
        run(corpus, out, decontaminate=[str(tmp_path / "b.jsonl")])
    assert not out.exists()
