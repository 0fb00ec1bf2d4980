"""What each stage of curation has dropped and why, as the manifest records it."""

from dataclasses import dataclass, field

from data_tools.filters.curation import DECONTAMINATE, Curation
from data_tools.filters.decisions import DUPLICATE, NEAR_DUPLICATE, Decision


@dataclass(frozen=True)
class Stage:
    name: str
    documents: int  # the training documents that have reached it
    dropped: dict[str, int] = field(default_factory=dict)  # by reason, the most frequent first
    edited: int = 0  # the documents whose text it has changed

    @property
    def lost(self) -> int:
        return sum(self.dropped.values())

    def summary(self) -> str:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in self.dropped.items())
        explained = f" ({reasons})" if reasons and self.name not in (DUPLICATE[0], NEAR_DUPLICATE[0]) else ""
        edited = f", and changed {self.edited:,}" if self.edited else ""
        return f"dropped {self.lost:,} of {self.documents:,}{explained}{edited}"


def stages_of(decision: Decision, curation: Curation, dedup: bool) -> list[Stage]:
    """The stages in the order in which they run. Empty without curation, as the manifest counts copies anyway."""
    others = {DECONTAMINATE: bool(curation.benchmarks), DUPLICATE[0]: dedup and bool(curation)}
    others |= {NEAR_DUPLICATE[0]: curation.finds_near_copies}
    names = [*(each.name for each in curation.filters), *(name for name, is_on in others.items() if is_on)]
    dropped = sorted(decision.dropped["train"].items(), key=lambda item: (-item[1], item[0]))
    documents = decision.holdout.documents + sum(count for (stage, _), count in dropped if stage in names)
    stages = []
    for number, name in enumerate(names):
        reasons = {reason: count for (stage, reason), count in dropped if stage == name and count}
        edited = sum(count for editors, count in decision.edited.items() if editors >> number & 1)
        stages.append(Stage(name, documents, reasons, edited))
        documents -= stages[-1].lost
    return stages
