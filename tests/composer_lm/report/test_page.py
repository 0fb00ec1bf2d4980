"""Reports, read back with an HTML parser."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from composer_lm.cli import main
from composer_lm.report.chart import Line, line_chart
from composer_lm.report.page import write_report
from tests.finished_runs import write_run


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def reported(*folders):
    write_report(list(folders), Path("report.html"))
    return Page("report.html")


def test_a_real_run_shows_its_four_charts_and_its_scores(finished):
    page, summary = reported(finished), json.loads((finished / "summary.json").read_text())
    assert {"Loss, by step", "Learning rate", "Tokens per second", "Gradient norm"} <= set(page.texts)
    assert page.after("finished", 3) == ["10", "2,560", f"{summary['parameters']:,}"]
    for place in (10, 2560, summary["flops"]):
        assert f"val/loss at {place:,}: {summary['metrics']['val/loss']:.4g}" in page.texts
    assert {"Best val/loss", "Loss, by minutes"} <= set(page.texts)


def test_seeds_share_a_line_and_a_band_and_no_two_lines_of_a_chart_look_alike():
    sets = [f"set{n}/loss" for n in range(6)]
    for name, seed, rate in (("a1", 1, 1), ("a2", 2, 1), ("b", 1, 2)):
        scores = dict.fromkeys(sets, seed * rate) | {"piqa/acc": 0.5, "piqa/acc_stderr": 0.1, "stream/web/loss": 1}
        write_run(name, [{"step": step, **scores} for step in (1, 2)], seed=seed, optimizer={"lr": rate})
    page = reported(*map(Path, ("a1", "a2", "b")))
    assert {"a*: set5/loss, 2 seeds at 2: 1.5", "b: set5/loss at 2: 2", "Benchmarks", "Streams"} <= set(page.texts)
    assert page.after("piqa/acc", 3) == ["0.5000 ± 0.1000"] * 3
    charts = Path("report.html").read_text().split("<figure")[1:]
    styles = [re.findall('<g class="line (.*?)"', chart) for chart in charts]
    assert sum(map(len, styles)) == 16 and all(len(set(each)) == len(each) for each in styles)
    assert [chart.count("<polygon") for chart in charts] == [4, 2, 2, 1]


def test_names_and_generated_text_stay_text():
    text = '"><script src="x"></script><img onerror=y>&amp;'
    tables = [
        {"step": 1, "name": "samples", "columns": ["prompt", "text"], "rows": [[text, text], ["", "\ud800"]]},
        {"step": 1, "name": text, "columns": [text], "rows": [[text]]},
    ]
    metrics = [{"step": 1, text: 1.0, f"{text}/loss": 2.0}]
    first = write_run("a", metrics, tables, {"resumed_from": [1]}, run_name=text, **{text: text})
    for page in (reported(first), reported(first, write_run("b"))):
        assert page.texts.count(text) >= 7
        assert not page.tags & {"script", "img", "link"}
        assert not page.attributes & {"src", "href", "onerror"}


def test_runs_overlay_with_the_settings_that_differ(capsys):
    for name, lr in (("slow", 0.00012345), ("fast", 0.1)):
        metrics = [{"step": step, "train/loss": 3 - lr * step} for step in (1, 2)]
        write_run(name, metrics, summary={"resumed_from": [1]}, run_name="gpt", run_dir=name, optimizer={"lr": lr})
    assert main(["report", "slow", "fast"]) == 0
    page = Page(capsys.readouterr().out.strip())
    assert page.after("Setting", 6) == ["slow", "fast", "optimizer.lr", "0.00012345", "0.1", "\n"]
    assert {"fast: train/loss at 2: 2.8", "slow: train/loss at 2: 3", "fast: resumed from step 1"} <= set(page.texts)


def test_only_the_latest_of_a_table_shows_and_no_histogram():
    names = ("classes", "histograms")
    tables = [{"step": n, "name": name, "columns": ["f1"], "rows": [[n / 4]]} for n in (1, 2) for name in names]
    page = reported(write_run("run", tables=tables))
    assert page.after("f1", 1) == ["0.5"]
    assert not {"0.25", "histograms"} & set(page.texts)


def test_empty_null_and_torn_metrics_are_borne():
    assert "No metrics have been logged." in reported(write_run("empty")).texts
    run = write_run("run", [{"step": 0, "train/loss": None, "lr": 0.0, "grad_norm": 1e38}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "train/lo')
    assert {"lr at 0: 0", "grad_norm at 0: 1e+38"} <= set(reported(run).texts)
    assert not re.search(r"\b(nan|inf)\b", Path("report.html").read_text())


def test_a_million_steps_make_a_small_chart_that_keeps_a_spike():
    values = [1.0] * 10**6
    values[500_001] = 9.0
    chart = line_chart("spike", [Line("loss", range(10**6), values)])
    band = [tuple(map(float, point.split(","))) for point in re.search('polygon points="(.*?)"', chart)[1].split()]
    (left, _), (right, _), (x, y) = min(band), max(band), min(band, key=lambda point: point[1])
    assert len(chart) < 20_000
    assert x == pytest.approx((left + right) / 2, abs=1)
    assert y < float(re.search(r'y="([\d.]+)"[^>]*>8<', chart)[1])  # above the tick for 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "Name the runs in it: runs/a"),
        (["typo"], "not a run folder"),
        (["runs/a", "--out", "runs"], "a file"),
    ],
)
def test_wrong_input_gets_one_message(arguments, message, capsys):
    write_run("runs/a")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
