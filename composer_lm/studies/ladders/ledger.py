"""What a ladder records of each size: its settings, which process trains it, and its rungs' results."""

import io
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from composer_lm.checkpoints.run_folder import RunFolder
from composer_lm.recipe.changes import changes
from composer_lm.report.text import write_csv
from composer_lm.studies.ladders.definition import Ladder, Rung
from composer_lm.studies.sharing import locked, open_storage
from data_tools.common.errors import InputError, import_extra
from data_tools.common.ownership import not_ours
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

FORMAT_VERSION = 1
RESULTS = "runs.csv"
COLUMNS = ["run", "parameters", "non_embedding_parameters", "tokens", "flops", "loss"]
_TERMS = "terms.json"
_OWNER = ".owner"

Row = dict[str, Any]


class Ledger:
    """A size's rungs continue from each other, so one process has them all.

    In one folder, locks settle which. Between folders, the first to enter a size in `storage` keeps it.
    """

    def __init__(self, ladder: Ladder, rungs: Sequence[Rung] = ()) -> None:
        self._data = {rung.size: rung.data for rung in rungs}
        self.ladder, self.results = ladder, Store(str(ladder.folder / RESULTS))
        Store(str(ladder.folder)).check_writable()
        if self.results.path.exists() and not self.results.read().startswith(_as_csv([])):
            raise not_ours(self.results, "give the ladder another --out.")
        self.storage = None
        if ladder.file.storage:
            self.optuna = import_extra("optuna", "sweep", "A ladder's `storage`")
            self.storage = open_storage(self.optuna, ladder.file.storage, ladder.place)
        for size in ladder.file.sizes:
            self._refuse_changes(size)
        for folder in (file.parent for file in ladder.folder.glob(f"*/{_TERMS}")):
            if folder.name not in ladder.file.sizes:
                raise InputError(
                    f"{ladder.folder} holds the size '{folder.name}', which `sizes` does not list. List it again, or "
                    f"move {folder} out of the ladder."
                )

    @contextmanager
    def claim(self, size: str) -> Iterator[bool]:
        """Whether this process is to train a size."""
        folder = Store(str(self.ladder.folder / size))
        with locked(folder.path / ".ladder-lock") as is_ours:
            if is_ours and self.storage:
                is_ours = self._claim_in_storage(size, folder / _OWNER)
            if is_ours:
                (folder / _TERMS).write(json.dumps(self._terms(size), indent=2).encode())
            yield is_ours

    def record(self, rung: Rung) -> None:
        """Let other machines know a finished rung's result."""
        if self.storage:
            self._study(rung.size).set_user_attr(rung.name, self.row(rung))

    def row(self, rung: Rung) -> Row | None:
        """A rung's result, if any machine has finished it."""
        summary = RunFolder(self.ladder.rung_folder(rung)).read_summary()
        if summary.get("status") != "finished":
            return self._study(rung.size).user_attrs.get(rung.name) if self.storage else None
        sizes = {name: summary[name] for name in COLUMNS[1:-1]}
        return {"run": rung.name, **sizes, "loss": summary["metrics"].get(self.ladder.file.metric)}

    def write_results(self, rungs: list[Rung]) -> list[Row]:
        rows = list(filter(None, map(self.row, rungs)))
        self.results.write(_as_csv(rows))
        return rows

    def _terms(self, size: str) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **without_secrets(self._settings(size))}

    def _settings(self, size: str) -> dict[str, Any]:
        return self.ladder.terms(size) | {"shards": self._data.get(size)}

    def _study(self, size: str) -> Any:
        name = f"{self.ladder.file.name}/{size}"
        return self.optuna.create_study(storage=self.storage, study_name=name, load_if_exists=True)

    def _claim_in_storage(self, size: str, owner: Store) -> bool:
        """Whether this folder owns a size. The database numbers the claims, and the first complete one wins."""
        if not owner.version():
            owner.write(uuid.uuid4().hex.encode())
        study, ours = self._study(size), owner.read().decode()

        def owners() -> list[str]:
            return [trial.user_attrs["owner"] for trial in study.trials if trial.user_attrs]

        if not owners():
            study.add_trial(self.optuna.trial.create_trial(value=0, user_attrs={"owner": ours}))
        if is_ours := owners()[0] == ours:
            study.set_user_attr("terms", self._terms(size))
        return is_ours

    def _refuse_changes(self, size: str) -> None:
        folder = self.ladder.folder / size
        has_saved = any(RunFolder(rung).read_summary().get("checkpoint") for rung in folder.glob("*ba"))
        began = [json.loads((folder / _TERMS).read_bytes())] if has_saved and (folder / _TERMS).exists() else []
        for terms in filter(None, [*began, self.storage and self._study(size).user_attrs.get("terms")]):
            if terms.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{self.ladder.folder} has a newer format. Upgrade composer-lm.")
            for change in changes(terms, self._settings(size)):
                raise InputError(
                    f"The size '{size}' began with other settings ({change}), so its rungs would not fit one law. "
                    f"Undo that. Or, to train it anew, give it another name and move {folder} out of the ladder."
                )


def _as_csv(rows: list[Row]) -> bytes:
    write_csv(text := io.StringIO(), rows, COLUMNS)
    return text.getvalue().encode()
