"""Small collectives, by which the ranks agree on a decision or share a result."""

from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from composer_lm.distributed.world import World
from data_tools.common.errors import Failure

T = TypeVar("T")

# Groups are used again, and never destroyed: gloo's destructor holds the GIL while it waits for threads that need it.
_spare_groups: defaultdict[tuple[Any, float], list[Any]] = defaultdict(list)


class Ranks:
    """A gloo process group of its own: it never waits for a GPU, and a thread may use one while training runs."""

    def __init__(self, world: World, timeout: float) -> None:
        self.world, self.timeout = world, timeout
        self.group = None
        if world.size > 1:
            self._spares = spares = _spare_groups[dist.group.WORLD, timeout]
            self.group = spares.pop() if spares else dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on any rank."""
        if self.group is None:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
        return votes.bool().tolist()

    def each(self, work: Callable[[], T], *, only_if: bool = True) -> list[T]:
        """The results of `work` on the ranks where `only_if` holds. A `Failure` on one of them is raised on all.

        They should be small: every rank makes room for the largest, once for each rank.
        """
        outcome = [_outcome(work)] if only_if else []
        outcomes = [outcome] * self.world.size
        if self.group is not None:
            dist.all_gather_object(outcomes, outcome, self.group)
        return [_result(result) for outcome in outcomes for result in outcome]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result, of any size. No rank returns before all have come."""
        outcome: list[Any] = [_outcome(work) if self.world.rank == 0 else None]
        if self.group is not None:
            dist.broadcast_object_list(outcome, 0, self.group, torch.device("cpu"))
            self.any(False)
        return _result(outcome[0])

    def close(self) -> None:
        """Hand the group on to the next `Ranks` in this process. All ranks must close theirs in the same order."""
        if self.group is not None:
            self._spares.append(self.group)


def _outcome(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Failure as failure:
        return failure


def _result(outcome: T | Failure) -> T:
    if isinstance(outcome, Failure):
        raise outcome
    return outcome
