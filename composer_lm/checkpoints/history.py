"""A run's metrics and tables in its checkpoints, at a cost that does not grow with their length.

A short history is copied into each checkpoint. Of a long one, each part is stored once in the shared folder, and a
checkpoint holds only the rest.
"""

import logging
import shutil
from pathlib import Path
from typing import IO, Any

import xxhash

from composer_lm.checkpoints.record import FILENAME, HISTORY, SHARED, Record, new_shared_folder
from composer_lm.checkpoints.store import shared_beside
from data_tools.common.storage import Store, replacing

log = logging.getLogger(__name__)

PART_BYTES = 256 * 1024

Parts = dict[str, dict[str, Any]]  # as in a record's `shared`


class History:
    """The history in `run_dir`, which begins with the `parts` that are stored already."""

    def __init__(self, run_dir: Path, parts: Parts | None = None) -> None:
        self.run_dir, parts = run_dir, parts or {}
        self.parts = [f"{SHARED}/{name}" for name in parts]
        self.stored = {file: sum(part["bytes"] for part in _parts_of(file, parts).values()) for file in HISTORY}

    def size(self) -> int:
        return sum(path.stat().st_size for file in HISTORY if (path := self.run_dir / file).exists())

    def attach(self, folder: Path, step: int) -> list[str]:
        """Copy what is not stored yet to a checkpoint's folder. Returns the names of that and of the earlier parts."""
        names = []
        for file in (file for file in HISTORY if (self.run_dir / file).exists()):
            size = (self.run_dir / file).stat().st_size
            start = self.stored[file] if self.stored[file] <= size else 0  # or it was deleted under the run
            if size - start > PART_BYTES:
                name, self.stored[file] = f"{new_shared_folder(step)}/{file}", size
                self.parts.append(name)
            else:
                name, self.stored[file] = _rest_name(file) if any(p.endswith(file) for p in self.parts) else file, start
                names.append(name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.run_dir / file).open("rb") as source, (folder / name).open("wb") as copy:
                source.seek(start)
                shutil.copyfileobj(source, copy)
        return [*self.parts, *names]


def restore(run_dir: Path, file: str, checkpoint: Path, shared: Store | None) -> Parts | None:
    """Put one file back as the checkpoint has it. Returns the stored parts that it begins with; None if it has none."""
    has_record = (checkpoint / FILENAME).exists()
    record = Record.decode((checkpoint / FILENAME).read_bytes()) if has_record else None
    parts = _parts_of(file, record.shared) if record else {}
    rest = checkpoint / (_rest_name(file) if parts else file)
    has_rest = rest.name in record.files if record else rest.exists()
    if not (parts or has_rest):
        return None
    shared = shared or shared_beside(Store(str(checkpoint)))
    with replacing(run_dir / file) as scratch, scratch.open("wb") as whole, (run_dir / file).open("a+b") as earlier:
        earlier.seek(0)
        good = {name: part for name, part in parts.items() if _copy_part(earlier, shared / name, part, whole)}
        whole.write(rest.read_bytes() if has_rest else b"")
    return good


def _copy_part(earlier: IO[bytes], stored: Store, part: dict[str, Any], whole: IO[bytes]) -> bool:
    """A part is downloaded only if the run folder no longer has it. A lost one is no reason to lose the run."""
    data = earlier.read(part["bytes"])
    if xxhash.xxh3_128_hexdigest(data) != part["xxh3_128"]:
        try:
            data = stored.patient().read()
        except FileNotFoundError:
            data = b""
    if xxhash.xxh3_128_hexdigest(data) != part["xxh3_128"]:
        log.warning(f"{stored} is damaged or missing, so the run's {stored.url.rpartition('/')[2]} lacks those steps.")
        return False
    whole.write(data)
    return True


def _parts_of(file: str, parts: Parts) -> Parts:
    return {name: part for name, part in parts.items() if name.endswith(f"/{file}")}


def _rest_name(file: str) -> str:
    return file.replace(".jsonl", ".rest.jsonl")
