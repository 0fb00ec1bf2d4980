"""The simplest filters and the budgets: empty, short and duplicate documents, and unwanted answers."""

from dataclasses import dataclass

from data_tools.common.errors import InputError
from data_tools.common.records import Answered, Conversation, Preference, TokenFile, dialogues_in, texts
from data_tools.filters.measures import Measured


@dataclass(frozen=True)
class Selection:
    """Which documents to keep. The budgets apply to the training input, before any of it is held out."""

    dedup: bool = False
    min_length: int = 0
    max_documents: int | None = None
    max_size: int | None = None  # in the units of `Measured.size`
    has_token_budget: bool = False  # which becomes a `max_size` only once the text is read

    @property
    def has_budget(self) -> bool:
        return bool(self.max_documents or self.max_size or self.has_token_budget)

    def reason_to_drop(self, document: Measured) -> str | None:
        """Why to drop a document, if that can be decided without the others."""
        record, length = document.record, document.size
        if isinstance(record, TokenFile) and (self.dedup or self.min_length):
            raise InputError(f"--dedup and --min-length are for text, and {record.name} holds ids. Leave them out.")
        if not length:
            return "empty"
        if not isinstance(record, str) and isinstance(record, Answered):
            if isinstance(record, Preference) and record.is_tie:
                return "tie"
            if any(isinstance(each, Conversation) and not each.scored for each in dialogues_in(record)):
                return "unwanted"
            length = sum(map(len, texts(record)))
        return "short" if length < self.min_length else None
