"""Each tutorial's own commands, on a little data and with tiny models."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import pipeline

from composer_lm.cli import main
from data_tools.common.storage import Store
from tests import bases, benchmark_files, post_training, runs
from tests.chats import write_rows
from tests.data_tools.converting import documents_in, prose, read_jsonl

TUTORIALS = runs.ROOT / "docs/tutorials"
# Bash expands the loops and patterns. Of what it would run, the commands that matter are only printed.
SHELL = """
composer-lm() { printf '%s\\0' composer-lm "$@"; echo; }
rm() { printf '%s\\0' rm "$@"; echo; }
head() { cat; }
for program in apt-get dpkg curl grep make python; do eval "$program() { :; }"; done
"""
TINY = ["model.d_model=16", "model.n_heads=2", "model.n_layers=2", "global_train_batch_size=4", "max_duration=2ba"]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipes").symlink_to(runs.ROOT / "recipes")


@pytest.fixture
def shards(tmp_path):
    return runs.write_corpus(tmp_path / "corpus")


def write_texts(*folders):
    for number, folder in enumerate(folders):
        Path(folder).mkdir(parents=True)
        Path(folder, "text.txt").write_text(runs.TEXT[number * 30_000 :][:30_000])


def follow(name, replaced=None, **added):
    """Run a page, with some text replaced, and with words added to each verb or its recipe. Returns the statuses."""
    page = (TUTORIALS / f"{name}.md").read_text()
    for old, new in (replaced or {}).items():
        assert old in page
        page = page.replace(old, new)
    for file, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(file).write_text(content)
    script = SHELL + "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    printed = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True).stdout
    statuses = []
    for program, *words in (line.split("\0")[:-1] for line in printed.splitlines()):
        if program == "rm":
            for folder in words[1:]:
                shutil.rmtree(folder)
        else:
            statuses.append(main([*words, *added.get(Path(words[1]).name, []), *added.get(words[0], [])]))
    return statuses


def test_every_tutorial_has_a_test():
    assert all(f'follow("{page.stem}"' in Path(__file__).read_text() for page in TUTORIALS.iterdir())


def test_pretraining(capsys):
    write_texts(*(f"debian/usr/share/doc/{name}/html/_sources" for name in ("linux-doc-6.1", "python3.11")))
    write_rows(Path("lambada_openai.jsonl"), benchmark_files.rows_of("word"))
    assert set(follow("pretraining", train=TINY, generate=["--max-new-tokens=3"])) == {0}
    assert re.search("lambada_openai.*bits_per_byte|bits_per_byte.*lambada_openai", capsys.readouterr().out, re.DOTALL)
    (sample,) = pipeline("text-generation", "exported", device="cpu")("The", max_new_tokens=3, do_sample=False)
    assert len(sample["generated_text"]) > 3


def test_comparing(capsys):
    Path("shakespeare.txt").write_text(runs.TEXT[:10_000])
    assert set(follow("comparing", train=TINY, sweep=TINY)) == {0}
    last_table = capsys.readouterr().out.rpartition("against the best")[2]
    assert last_table.count("1 2 3") == 4 and Path("optimizers.html").exists()


@pytest.mark.faults
def test_predicting(capsys):
    write_texts(*(f"debian/usr/share/doc/{name}/html/_sources" for name in ("linux-doc-6.1", "python3.11")))
    ladder = (runs.ROOT / "recipes/ladders/gpt.yaml").read_text().replace("../gpt.yaml", "recipes/gpt.yaml")
    Path("gpt.yaml").write_text(ladder.replace("Mtok", "ktok").replace("20ba", "1ba").replace("size: 32", "size: 4"))
    small = {"ladder recipes/ladders/": "ladder ", "586ba": "5ba", "17.5Mtok": "2ktok"}
    assert set(follow("predicting", small)) == {0}
    assert "Predicted for 925k parameters" in capsys.readouterr().out
    assert runs.summary("runs/target")["parameters"] == 924_560


def test_a_chat_model(monkeypatch):
    write_texts("my_texts")
    problems = post_training.problems(120)
    write_rows(Path("problems.jsonl"), problems)
    write_rows(Path("chats.jsonl"), [{"instruction": row["prompt"], "output": row["response"]} for row in problems])
    write_rows(Path("mine.jsonl"), benchmark_files.rows_of("answer", 2))
    monkeypatch.setattr("sys.stdin", io.StringIO("1+1=\n"))
    small = {"16384": "300", "1024": "128", "max_new_tokens=256": "max_new_tokens=4"}
    added = {"pretrain.yaml": TINY, "train": TINY[3:], "chat": ["--max-new-tokens=3"]}
    assert set(follow("chat-model", small, **added)) == {0}
    assert len(runs.series("runs/grpo", "train/reward")) == 2


def test_a_new_language(shards, capsys):
    bases.write_base("base", "gpt2", shards, max_position_embeddings=128)
    Path("data/german-text").mkdir(parents=True)
    for name, text in (("train", runs.TEXT[:20_000]), ("val", runs.TEXT[-1000:])):
        write_rows(Path(f"data/german-text/{name}.jsonl"), [{"text": text}])
    small = {"distilbert/distilgpt2": "base", "8192": "300"}
    assert set(follow("new-language", small, train=[*TINY[3:], "max_duration=5ba", "model.focus.dim=8"])) == {0}
    assert capsys.readouterr().out.count("bits_per_byte") == 2


def test_a_classifier(shards):
    from transformers import AutoModel

    bases.write_base("encoder", "bert", shards, auto_class=AutoModel, max_position_embeddings=128)
    for name, numbers in (("train", range(120)), ("test", range(200, 210))):
        Path(f"{name}.csv").write_text("text,category\n" + "".join(f"is it {n},{'ab'[n % 2]}\n" for n in numbers))
    small = {"sentence-transformers/all-MiniLM-L6-v2": "encoder"}
    assert set(follow("classifier", small, train=["max_duration=1ep"])) == {0}
    rows = list(csv.DictReader(Path("predicted.csv").read_text().splitlines()))
    accuracy = sum(row["label"] == row["category"] for row in rows) / 10
    assert runs.summary("runs/classify")["metrics"]["test/accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("is_remote", [True, False], ids=["bucket", "folder"])
def test_spot_instances(s3, is_remote):
    write_texts("my_texts")
    store = s3 if is_remote else "store"
    small = {"s3://bucket": store, "30s": "0.001s"}
    assert follow("spot-instances", small, train=TINY, generate=["--max-new-tokens=3"]) == [0, 143, 0, 0]
    summary = runs.summary("runs/spot")
    assert (summary["status"], summary["resumed_from"]) == ("finished", [1])
    assert "model.safetensors" in Store(f"{store}/runs/spot/model").files()


def test_a_clean_corpus_with_a_users_filter_too():
    pages = {"tutorial/a": prose(0), "quotes": prose(0) + prose(1), "genindex": prose(2), "short": "Too short."}
    pages |= {"one": prose(3), "copy": prose(3), "near": prose(3) + " It ends.", "spam": f"{prose(4)} A casino."}
    for number, (name, text) in enumerate(pages.items()):
        page = Path("debian/usr/share/doc", "debian-handbook" if number > 4 else "python3.11", f"html/{name}.html")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(f"<nav>Menu</nav><p>{text}</p>")
    Path("mine.py").write_text(re.findall(r"```python\n(.*?)```", (TUTORIALS / "../curation.md").read_text(), re.S)[0])
    assert follow("clean-corpus", convert=["--filter", "mine.py", "--val-fraction", "0"]) == [0, 0]
    assert documents_in("data/clean", "train") == [prose(3).replace("\n", " ")]
    reasons = "decontaminate: tutorial, duplicate, near-duplicate, mine.py: refused, repetition: max_top_2_gram"
    assert {row["reason"] for row in read_jsonl("rejects.jsonl")} == set(reasons.split(", "))
