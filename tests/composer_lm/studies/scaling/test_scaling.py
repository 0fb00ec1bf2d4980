"""Fitting points that a known law has made."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from composer_lm.cli import main
from composer_lm.studies.scaling.law import Fit, Points
from composer_lm.studies.scaling.points import points_of_table
from data_tools.common.errors import InputError
from tests.finished_runs import write_finished

TRUTH = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}
GRID = list(itertools.product((10**7, 3 * 10**7, 10**8, 3 * 10**8), (10**8, 10**9, 10**10)))


def law(size, tokens):
    return TRUTH["E"] + TRUTH["A"] / size ** TRUTH["alpha"] + TRUTH["B"] / tokens ** TRUTH["beta"]


def fit(pairs, factors=1.0):
    sizes, tokens = np.array(pairs, float).T
    return Fit(Points(sizes, tokens, law(sizes, tokens) * factors))


def test_the_law_and_the_best_size_are_found_from_finished_runs(capsys):
    for size, tokens in GRID:
        write_finished(f"runs/{size}-{tokens}", {"val/loss": law(size, tokens)}, {"parameters": size, "tokens": tokens})
    write_finished("runs/cut", {"val/loss": 9.0}, {"parameters": 10**7, "status": "preempted"})
    assert main(["scaling", "runs", "--predict", "1.4B", "28e9", "--budget", "1e21", "--json"]) == 0
    output = capsys.readouterr()
    result, sizes = json.loads(output.out), np.geomspace(1e8, 1e11, 10**4)
    assert {name: result[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-3) and "runs/cut" in output.err
    assert result["prediction"]["loss"] == pytest.approx(law(1.4e9, 28e9), rel=1e-4)
    assert result["best"]["parameters"] == pytest.approx(sizes[law(sizes, 1e21 / 6 / sizes).argmin()], rel=0.01)
    assert Path("runs/scaling.html").read_text().count("<circle") > 2 * len(GRID)


@pytest.mark.parametrize("noise", [0, 0.005])
def test_there_is_no_best_size_if_the_loss_does_not_fall_with_the_size(noise, capsys):
    losses = [3 + 410 / tokens**0.35 for _, tokens in GRID] + np.random.default_rng(0).normal(0, noise, len(GRID))
    rows = [f"{size},{tokens},{loss}" for (size, tokens), loss in zip(GRID, losses, strict=True)]
    Path("runs.csv").write_text("\n".join(["parameters,tokens,loss", *rows]))
    assert main(["scaling", "runs.csv", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["best"] is None and "fall with the size," in output.err
    assert main(["scaling", "runs.csv", "--where", "tokens=5"]) == 2 and "1000000000" in capsys.readouterr().err


def test_a_size_that_is_too_narrow_for_the_law_is_warned_of(capsys):
    rows = [f"{size},{tokens},{2 + 1e8 / size**1.2 + 410 / tokens**0.28}" for size, tokens in GRID]
    Path("runs.csv").write_text("\n".join(["parameters,tokens,loss", *rows]))
    assert main(["scaling", "runs.csv"]) == 0 and "too narrow" in capsys.readouterr().err


def test_an_outlier_does_not_move_the_law_and_the_largest_runs_error_widens_the_interval():
    found = fit(GRID, np.array([1.0] * 11 + [1.03]))
    assert found.law.alpha == pytest.approx(0.34, abs=0.02)
    assert found.held_out.error == pytest.approx(1 / 1.03 - 1, abs=1e-4)
    prediction = found.predict(3e9, 1e11)
    assert prediction["low"] < 0.975 * law(3e9, 1e11) and prediction["high"] > 1.025 * law(3e9, 1e11)


def test_a_size_that_departs_from_the_law_shows_when_all_its_runs_are_held_out():
    found = fit(GRID, np.array([1.0] * 9 + [0.96] * 3))
    assert found.held_out_size.error == pytest.approx(1 / 0.96 - 1, abs=1e-3) and abs(found.held_out.error) < 0.02
    prediction = found.predict(3e9, 1e11)
    assert prediction["low"] < 0.96 * prediction["loss"]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [(GRID[:5], "too few"), (GRID[:6] * 3, "too few"), ([(2**n, 20 * 2**n) for n in range(20, 30)], "told apart")],
)
def test_points_that_cannot_determine_the_law_are_refused(pairs, message):
    with pytest.raises(InputError, match=message):
        fit(pairs)


@pytest.mark.parametrize(
    "text",
    [
        "parameters,tokens,loss\n1500000,30000000,3.125",
        '\ufeffMy runs\r\n\r\nLoss, Tokens, Params\r\n3.125, "30,000,000", 1.5M\r\n,,\r\n',
        "set;params;tokens;c4_loss\na;1,5E+06;30000000;3,125\n",
    ],
)
def test_a_table_gives_the_same_however_it_is_saved(text):
    Path("runs.csv").write_text(text)
    assert points_of_table("runs.csv", None, False, {}) == [(1.5e6, 3e7, 3.125)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameters,tokens,loss\n1,2,nan", "line 2: loss"),
        ("parameters,tokens,loss\n1.4,2,3", "line 2: parameters"),
        ("parameters,tokens,loss\n1,000,2,3", "line 2: it has more cells"),
        ("parameters,tokens,a_loss,b_loss\n", "--metric"),
        ("run,parameters,tokens,loss\na,1,2,3\nTotal,1,2,3", "line 3: 'Total'"),
        ("1,2,3", "no column 'tokens'"),
    ],
)
def test_a_bad_table_is_refused(text, message):
    Path("runs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        points_of_table("runs.csv", None, False, {})
