"""`ladder`: train each size at each budget, continuing from where the ladder was."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from composer_lm.distributed.signals import StopRequest, listening
from composer_lm.distributed.world import World
from composer_lm.report.table import number
from composer_lm.report.text import aligned
from composer_lm.studies.ladders.definition import Ladder, Rung
from composer_lm.studies.ladders.ledger import COLUMNS, Ledger, Row
from composer_lm.studies.process import OUTPUT, ForkServer, Runner
from composer_lm.workflows.ladder.check import check_recipes, plan_rungs
from data_tools.common.errors import Failure, InputError

log = logging.getLogger(__name__)


def ladder(
    path: str | Path, overrides: Sequence[str] = (), *, ranks: int | None = None, out: str | None = None
) -> list[Row]:
    """Print the finished rungs and return them. `overrides` change the recipe in all of them."""
    if World.detect().size > 1:
        raise InputError("A ladder starts each run's ranks itself. Run it without a launcher, and give --ranks.")
    defined, failures = Ladder.read(path, overrides, ranks=ranks, ladder_dir=out), []
    check_recipes(defined)
    with closing(ForkServer()) as server:
        log.info("Checking the rungs.")
        rungs, warnings = server.call(partial(plan_rungs, defined))
        ledger, runner = Ledger(defined, rungs), Runner(defined.recipe, defined.file.ranks, server, StopRequest())
        _announce(rungs, warnings)
        with listening(runner.request):
            for size in defined.file.sizes:
                with ledger.claim(size) as is_ours:
                    if is_ours and (failure := _train_rungs(size, rungs, ledger, runner)):
                        failures.append(failure)
    rows = ledger.write_results(rungs)
    cells = [[row["run"], *("-" if row[key] is None else number(row[key]) for key in COLUMNS[1:])] for row in rows]
    print(*aligned([[*COLUMNS[:-1], defined.file.metric], *cells]), sep="\n")
    if failures:
        raise Failure(f"{' '.join(failures)} The same command tries those again.")
    if len(rows) < len(rungs):
        log.info("Some sizes are another process's. Run this again when they end, or where their folders are.")
    log.info(f"To fit the law: composer-lm scaling {ledger.results}")
    return rows


def _announce(rungs: list[Rung], warnings: list[str]) -> None:
    shared, apart = sum(rung.own_steps for rung in rungs), sum(rung.steps for rung in rungs)
    log.info(
        f"{len(rungs)} rungs take {shared:,} steps, of {apart:,} that they would take apart. "
        "Their schedule is warmup_stable_decay, in place of the recipe's."
    )
    for warning in warnings:
        log.warning(warning)


def _train_rungs(size: str, rungs: list[Rung], ledger: Ledger, runner: Runner) -> str | None:
    """Train a size's rungs. Returns why one failed, since the longer ones depend on it."""
    defined = ledger.ladder
    for rung in (rung for rung in rungs if rung.size == size):
        folder, is_new = defined.rung_folder(rung), not ledger.row(rung)
        if cause := runner.finish(rung.name, defined.rung_overrides(rung), folder):
            log.warning(failure := f"{rung.name} failed: {cause} (see {folder / OUTPUT}).")
            return failure
        ledger.record(rung)
        ledger.write_results(rungs)
        if is_new and (row := ledger.row(rung)):
            log.info(f"{rung.name} finished with {defined.file.metric} {number(row['loss'] or math.nan)}.")
    return None
