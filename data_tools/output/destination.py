"""The output folder: whether to reuse, resume or replace the conversion there. No other file is ever touched."""

from pathlib import Path
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.ownership import not_ours
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER
from data_tools.output.inventory import TOKENIZER_LIST, Inventory, list_tokenizer
from data_tools.output.journal import Journal
from data_tools.output.manifest import FILENAME, SPLITS, UNFINISHED, Manifest
from data_tools.output.shards import list_shards

_FIX = "choose another --out."


def output_folder(location: str) -> Store:
    store = Store(location)
    if not location or (not store.is_remote and store.path.is_file()):
        raise InputError(f"--out '{location}' is not a folder. Give a folder or a URL.")
    return store


class Destination:
    def __init__(self, location: str) -> None:
        self.store = output_folder(location)
        found = Inventory.take(self.store)
        self.own_files, self.journal, self._foreign = found.own, found.journal, found.foreign
        if FILENAME not in self.own_files:  # a finished conversion may be up to date, and then nothing is written
            self.refuse_foreign_files()

    def refuse_foreign_files(self) -> None:
        if self._foreign:
            raise not_ours(self.store / self._foreign[0], _FIX)

    def owns(self, path: Path) -> bool:
        """Whether a local file is our output, which must not become input when --out lies inside an input folder."""
        if self.store.is_remote or not self.own_files:
            return False
        path, root = path.resolve(), self.store.path.resolve()
        return path.is_relative_to(root) and path.relative_to(root).as_posix() in self.own_files

    def earlier_conversion(self) -> Manifest | None:
        """The finished conversion that is here, if any. Files that neither it nor a journal explains are refused."""
        if FILENAME not in self.own_files:
            unexplained = [name for name in self.own_files if not name.endswith(".tmp")]
            if unexplained and not self.journal:
                raise self.refusal(f"part of a conversion ({unexplained[-1]})")
            return None
        sizes = {self.store / name: size for name, size in self.own_files.items()}
        try:
            manifest = Manifest.read(self.store)
        except InputError:
            raise self.refusal(f"a conversion whose {FILENAME} is damaged, or is from a later release") from None
        try:
            shards = [shard for split in manifest.splits for shard in list_shards(self.store, split, manifest)]
        except InputError:
            self.refuse_foreign_files()
            raise
        for shard in shards:
            if sizes.get(shard.file) != shard.size:
                raise self.refusal(f"a conversion in which {shard.file} is missing or damaged")
        if "tokenizer/tokenizer.json" not in self.own_files:
            raise self.refusal("a conversion that has lost its tokenizer")
        return manifest

    def require_same(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := [
            f"{name} was {earlier.get(name)}, is {now[name]}" for name in now if earlier.get(name) != now[name]
        ]:
            raise self.refusal(f"a different conversion ({'; '.join(changes)})")

    def resumable(self, settings: dict[str, Any], fingerprint: str) -> Journal | None:
        """The journal of this same conversion, if it was interrupted and its shards are all still here."""
        journal = self.journal
        if not journal or FILENAME in self.own_files:
            return None
        is_same = (journal.settings, journal.fingerprint) == (settings, fingerprint)
        return journal if is_same and journal.files().items() <= self.own_files.items() else None

    def begin(self, journal: Journal, tokenizer: Path | None = None) -> None:
        """Save the journal, remove our other files but for the shards that it lists, and store a saved tokenizer."""
        store = self.store.patient()
        found = Inventory.take(store)  # anew, as a survey can take hours
        self._foreign = found.foreign
        self.refuse_foreign_files()
        names = _tokenizer_files(store, tokenizer, found) if tokenizer else []
        journal.write(store)
        stale = set(found.own) - {UNFINISHED, *journal.files(), *([TOKENIZER_LIST] if tokenizer else [])}
        # The manifest goes first, so that an interruption cannot leave something that looks complete.
        for name in sorted(stale, key=lambda name: name != FILENAME):
            (store / name).remove()
        if not self.store.is_remote:
            for folder in {(self.store / name).path.parent for name in stale if "/" in name}:
                if not folder.is_symlink() and not any(folder.iterdir()):
                    folder.rmdir()
        if tokenizer:
            list_tokenizer(store, names)
            for name in names:
                (store / "tokenizer" / name).upload(tokenizer / name)

    def finish(self, manifest: Manifest) -> None:
        manifest.write(self.store.patient())
        self.drop_journal()

    def drop_journal(self) -> None:
        """Remove the journal, the work folder, and any half-written shards that killed workers have left."""
        (self.store.patient() / WORK_FOLDER).remove_folder()
        for split in () if self.store.is_remote else SPLITS:
            for half_written in (self.store / split).path.glob(".shard.*.mds.*.tmp"):
                half_written.unlink(missing_ok=True)
        (self.store.patient() / UNFINISHED).remove()

    def refusal(self, content: str) -> InputError:
        self.refuse_foreign_files()  # --overwrite would not help
        return InputError(
            f"{self.store} already holds {content}. Add --overwrite to replace it, or choose another --out."
        )


def _tokenizer_files(out: Store, saved: Path, found: Inventory) -> list[str]:
    """The files to store. Some tokenizers have files with names of their own, which nothing could check earlier."""
    names = []
    for name in Store(str(saved)).files():
        file = out / "tokenizer" / name
        if f"tokenizer/{name}" in found.own or not file.version():
            names.append(name)
        elif file.read() != (saved / name).read_bytes():
            raise not_ours(file, _FIX)
    return names
