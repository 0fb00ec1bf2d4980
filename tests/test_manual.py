"""The manual's commands and links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import pipeline

from data_tools.filters.quality import FILTERS
from tests import runs

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").rglob("*.md"))]


def code(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (runs.ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As a checkout with some text in it."""
    monkeypatch.chdir(tmp_path)
    for name in ("composer_lm", "data_tools", "recipes"):
        Path(name).symlink_to(runs.ROOT / name)
    Path("my_texts").mkdir()
    Path("my_texts/topics.txt").write_text(runs.TEXT[:60_000])


@pytest.mark.faults
def test_the_quick_start_runs_and_its_export_works_in_a_pipeline(folder):
    _, *lines = next(block for block in code("README.md", "sh") if block.startswith("source ")).splitlines()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in lines:
        command = shlex.split(re.sub(r"max_duration=\w+", "max_duration=2ba", line), comments=True)
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    (sample,) = pipeline("text-generation", "exported", device="cpu")("The", max_new_tokens=3, do_sample=False)
    assert sample["generated_text"].startswith("The") and len(sample["generated_text"]) > 3


def test_the_python_page_runs(folder):
    names = {}
    exec(code("docs/python.md", "python")[0].replace("500ba", "2ba"), names)
    assert (names["summary"]["status"], len(names["trained"].network.blocks)) == ("finished", 2)


def test_the_page_on_curation_gives_each_threshold_its_default():
    rows = re.split(r"\n\| `(gopher|repetition|c4|fineweb)` ", (runs.ROOT / "docs/curation.md").read_text())[1:]
    for name, text in zip(rows[::2], rows[1::2], strict=True):
        given = {key: float(value) for key, value in re.findall(r"`(\w+)` ([\d.]*\d)", text)}
        defaults = vars(FILTERS[name]())
        assert given.items() <= defaults.items()
        assert all(key in given or re.search("stop_words|[6-9]_grams", key) for key in defaults)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target
    docs = runs.ROOT / "docs"
    assert page.name == "README.md" or f"({page.relative_to(docs)})" in (docs / "README.md").read_text()


def test_the_page_on_extending_runs(folder):
    Path("mine.py").write_text(code("docs/extending.md", "python")[0])
    Path("mine.yaml").write_text(code("docs/extending.md", "yaml")[0].replace("gpt.yaml", runs.GPT))
    summary = runs.fit("mine.yaml", runs.tiny(runs.write_corpus(Path("corpus")), "run", "max_duration=2ba"))
    assert summary["best"]["metric"] == "phrase/likelihood"
