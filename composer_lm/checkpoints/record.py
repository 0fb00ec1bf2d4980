"""The record that makes a folder a checkpoint. It is written after every file that it lists."""

import hashlib
import json
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from data_tools.common.errors import InputError

FORMAT_VERSION = 4
FILENAME = "record.json"
RECIPE = "recipe.yaml"  # in each checkpoint, and in the run folder
MERGED = "merged.json"  # among the files of a mean of several checkpoints, which has only weights
SHARED = "shared"  # the folder, beside a run's checkpoints, of the files that several of them have in common
HISTORY = ("metrics.jsonl", "tables.jsonl")  # they grow with the run, and a resume resets them to the checkpoint's


class Damaged(InputError):
    """A checkpoint is not what its record says."""


@dataclass(frozen=True)
class Record:
    step: int
    tokenizer: str  # this and `data` are fingerprints
    data: str
    best_steps: list[int] = field(default_factory=list)  # the best so far whose checkpoints are kept, best first
    milestone: bool = False
    before_eval: bool = False  # the run was preempted during this step's evaluation, which is still to be done
    stopped_early: bool = False
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> `measure` of that file
    format_version: int = FORMAT_VERSION
    shared: dict[str, dict[str, Any]] = field(default_factory=dict)  # likewise, for its files in the shared folder
    order: dict[str, Any] | None = None  # of the data; None if the run has the first release's
    muon_has_stacks: bool = False  # whether Muon trains stacked matrices. The first release gave them AdamW

    @property
    def name(self) -> str:
        return f"ba{self.step}{'-before-eval' if self.before_eval else ''}"

    def encode(self) -> bytes:
        fields = asdict(self)
        for name, since in (("shared", 2), ("order", 3), ("muon_has_stacks", 4)):
            if self.format_version < since:
                del fields[name]
        return json.dumps(fields, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        try:
            fields = json.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"A checkpoint has the newer format {fields['format_version']}. Upgrade composer-lm.")
            record = cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"its {FILENAME} cannot be read ({error})") from None
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in (*record.files, *record.shared)):
            raise Damaged(f"its {FILENAME} lists a file outside its folder")
        return record


def measure(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)  # type: ignore[type-var]
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def new_shared_folder(step: int) -> str:
    """Where a checkpoint's save puts files for later ones to share. No other save uses that name."""
    return f"{SHARED}/ba{step}-{uuid.uuid4().hex[:8]}"


def is_history(name: str) -> bool:
    """Whether a shared file is a part of the history. The others hold frozen weights."""
    return name.rpartition("/")[2] in HISTORY
