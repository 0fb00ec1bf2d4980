"""The folder of an export: which files in it are ours, and replacing them so that a kill does no harm."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from composer_lm.checkpoints.record import measure
from composer_lm.models.loading.hf_format import ADAPTER_CONFIG, ISOLATED
from composer_lm.models.loading.own_format import DESCRIPTION
from composer_lm.models.pretrained import ARCHITECTURE
from data_tools.common.errors import InputError
from data_tools.common.storage import Store, sync

log = logging.getLogger(__name__)

MANIFEST = ".composer-lm-export.json"
FORMAT_VERSION = 1
CARD = "README.md"
_STAGING = ".composer-lm-staging"
_CONFIGS = ("config.json", ADAPTER_CONFIG, DESCRIPTION)  # nothing loads a folder that has none of these
_LARGEST_DOWNLOAD = 1 << 25  # in object storage, a larger file is recognised by its size
# The names that an export may have, or that would be loaded with it.
_RESERVED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    rf"|{ARCHITECTURE}/config\.json|{DESCRIPTION}|{ISOLATED}|{CARD}"
)
_LEFT_BY_A_KILL = re.compile(r"\.probe-[0-9a-f]{8}|\.\.(probe-[0-9a-f]{8}|composer-lm-export\.json)\.[0-9a-f]{8}\.tmp")
_UNEDITED_CARD = re.compile(
    r"---\nlibrary_name: \w+\ntags: \[composer-lm\]\n---\n\n# .*\n\nA .*, exported by composer-lm\.\n\n"
    r"(- Made from `.*`, whose licence applies\n)?"
    r"(- Trained for [\d,]+ steps of \d+ rows of up to \d+ tokens, with \S+\n)?"
)


class ExportFolder:
    """A manifest gives the size and hash of each file that we wrote, so one that was edited since is not ours."""

    def __init__(self, store: Store) -> None:
        self.store, self.sizes = store, store.files()
        self.card = (store / CARD).read().decode(errors="replace") if CARD in self.sizes else ""
        self.manifest = self._read_manifest() if MANIFEST in self.sizes else None
        if self.manifest:
            listed = self.manifest["files"].items()
            self.ours = {name for name, versions in listed if name in self.sizes and self._is_one_of(name, versions)}
        else:
            self.ours = self._of_first_release()
        self.keeps_card = CARD in self.sizes and CARD not in self.ours and bool(self.manifest or self.ours)

    @property
    def holds_an_export(self) -> bool:
        """Whether the folder holds a complete export, which a new one would replace."""
        return (self.manifest or {}).get("is_complete", True) and not self.ours.isdisjoint(_CONFIGS)

    def is_from(self, source: Store, run_name: str) -> bool:
        """Whether the export was made from those checkpoints. The first release noted only the run's name."""
        if self.manifest:
            return self.manifest["source"] == self._tag(source)
        return f"\n# {run_name}\n" in self.card

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse if a file that is not ours has one of these names, or would be loaded with an export."""
        foreign = self.sizes.keys() - self.ours - ({CARD} if self.keeps_card else set())
        for name in sorted(foreign):
            if name in names or _RESERVED.fullmatch(name) or _RESERVED.fullmatch(name.partition("/")[0]):
                raise InputError(
                    f"{self.store / name} is a file that composer-lm did not export, or has been edited since. An "
                    "export would replace it or be loaded with it. Move it away, or choose another folder."
                )

    @contextmanager
    def staging(self, scratch: Path | None = None) -> Iterator[Path]:
        """An empty local folder for the new files. Where its name is fixed, what a kill leaves is cleared next time."""
        folder = (scratch or Path(tempfile.mkdtemp())) if self.store.is_remote else self.store.path / _STAGING
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def replace_with(self, staged: Path, source: Store) -> None:
        """The old config goes first and the new one comes last, so the folder never loads as a mix."""
        new = {name: [measure(staged / name)] for name in Store(str(staged)).files()}
        if self.keeps_card:
            log.warning(f"{self.store / CARD} has been edited, so it is kept. Check that it describes this export.")
            del new[CARD]
        same = {name for name in new.keys() & self.sizes.keys() - self.ours if self._is_one_of(name, new[name])}
        self.check(new.keys() - same)
        for name in filter(_LEFT_BY_A_KILL.fullmatch, self.sizes):
            (self.store / name).remove()
        listed = self.manifest["files"] if self.manifest else {}
        if listed != new or self.ours != new.keys():
            old = {name: listed.get(name) or [self._measure(name)] for name in self.ours}
            self._write_manifest({name: old.get(name, []) + new.get(name, []) for name in old | new}, source, False)
            for name in sorted(self.ours, key=lambda name: name not in _CONFIGS):
                (self.store / name).remove()
            for name in sorted(new, key=lambda name: name in _CONFIGS):
                self._move_in(staged, name)
        self._write_manifest(new, source, True)

    def _move_in(self, staged: Path, name: str) -> None:
        target = self.store / name
        if target.is_remote:
            target.upload(staged / name)
        else:
            sync(staged / name)
            target.path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / name, target.path)

    def _of_first_release(self) -> set[str]:
        """The files of a first-release export, which has no manifest. Its card says whether it is an adapter."""
        if ", exported by composer-lm." not in self.card:
            return set()
        is_adapter = "A LoRA adapter, exported" in self.card
        other_kind = ("model", "config.", "generation_", DESCRIPTION) if is_adapter else ("adapter_",)
        names = {name for name in filter(_RESERVED.fullmatch, self.sizes) if not name.startswith(other_kind)}
        return names if _UNEDITED_CARD.fullmatch(self.card) else names - {CARD}

    def _is_one_of(self, name: str, versions: list[dict[str, Any]]) -> bool:
        of_that_size = [version for version in versions if version["bytes"] == self.sizes[name]]
        found = self._measure(name) if of_that_size else {}
        return any(found.items() <= version.items() for version in of_that_size)

    def _measure(self, name: str) -> dict[str, Any]:
        file, size = self.store / name, self.sizes[name]
        if not file.is_remote:
            return measure(file.path)
        if size > _LARGEST_DOWNLOAD:
            return {"bytes": size}
        return {"bytes": size, "xxh3_128": xxhash.xxh3_128_hexdigest(file.read())}

    def _tag(self, source: Store) -> str:
        """The source's path, hashed since exports are shared, and relative so that both folders can move together."""
        is_local = not (source.is_remote or self.store.is_remote)
        place = os.path.relpath(source.place, self.store.place) if is_local else source.place
        return xxhash.xxh64_hexdigest(os.fsencode(place))

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.store / MANIFEST).read())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.store} was exported by a newer composer-lm. Upgrade it.")
            return {key: manifest[key] for key in ("source", "is_complete", "files")}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.store / MANIFEST} is damaged. Delete that file.") from None

    def _write_manifest(self, files: dict[str, Any], source: Store, is_complete: bool) -> None:
        manifest = {"format_version": FORMAT_VERSION, "source": self._tag(source), "is_complete": is_complete}
        (self.store / MANIFEST).write(json.dumps(manifest | {"files": files}, indent=2).encode())
