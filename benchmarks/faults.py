"""The faults of the fault drill, and the count of what they did."""

import random
import statistics
import sys
from collections import Counter
from dataclasses import dataclass, field
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1, Signals

from tests.processes import GROUP, LAUNCHER
from tests.proxy import CUT, SLOW_DOWN

OUTAGE, THROTTLING = "store outage", "30% of requests throttled"
RETURNING, IN_SAVE, IN_EXPORT = "a node that comes back", "SIGKILL in a background save", "SIGKILL in the export"
WEIGHTS = {
    SIGKILL: 5,
    SIGTERM: 5,
    SIGINT: 2,
    SIGUSR1: 2,
    OUTAGE: 1,
    THROTTLING: 2,
    RETURNING: 3,
    IN_SAVE: 4,
    IN_EXPORT: 1,
}
PROBLEMS = ("divergences", "hangs", "wrong exits", "lost checkpoints", "lost or changed files")


@dataclass(frozen=True)
class Fault:
    what: Signals | str
    target: object  # whom a signal goes to, or how the store fails
    steps: int | None  # how many steps are let pass first; None strikes during start-up
    chance: float  # picks the moment within a step, a save or the start-up, and an outage's length
    wipes: bool  # the next start is on an empty machine

    @classmethod
    def draw(cls, dice: random.Random, ranks: int) -> "Fault":
        (what,) = dice.choices(list(WEIGHTS), list(WEIGHTS.values()))
        if what in (OUTAGE, THROTTLING):
            failure = dice.choice([500, 503, CUT]) if what == OUTAGE else SLOW_DOWN
            return cls(what, failure, dice.randrange(20), dice.random(), wipes=False)
        target = dice.choice([dice.randrange(ranks), GROUP, *([LAUNCHER] if ranks > 1 else [])])
        steps = None if isinstance(what, Signals) and dice.random() < 0.1 else dice.randrange(20)
        return cls(what, target, steps, dice.random(), wipes=what == RETURNING or dice.random() < 0.25)

    @property
    def kind(self) -> str:
        if not isinstance(self.what, Signals):
            return self.what
        return f"{self.what.name} to {'a rank' if isinstance(self.target, int) else f'the {self.target}'}"


@dataclass
class Tally:
    faults: list[Fault] = field(default_factory=list)
    runs: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    seconds_to_exit: list[float] = field(default_factory=list)

    def count(self, fault: Fault) -> None:
        self.faults.append(fault)
        print(f"{len(self.faults)}: {fault.kind}{' in start-up' * (fault.steps is None)}", file=sys.stderr)

    def problem(self, kind: str, evidence: object) -> None:
        assert kind in PROBLEMS
        self.problems[kind] += 1
        print(f"Counted among the {kind}: {evidence}", file=sys.stderr)

    def show(self) -> None:
        lines = dict(sorted(Counter(fault.kind for fault in self.faults).items()))
        lines["faults in all"] = len(self.faults)
        lines["  during start-up"] = sum(fault.steps is None for fault in self.faults)
        lines["  with the working folder wiped"] = sum(fault.wipes for fault in self.faults)
        lines["runs compared"] = self.runs
        for label, count in (lines | {kind: self.problems[kind] for kind in PROBLEMS}).items():
            print(f"{label:<34}{count:>4}")
        if seconds := self.seconds_to_exit:
            median, worst = statistics.median(seconds), max(seconds)
            print(f"SIGTERM to exit, of {len(seconds)} while training: median {median:.2f} s, worst {worst:.2f} s")
