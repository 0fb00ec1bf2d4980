"""Import only those parts of Composer and its libraries that a command uses, which halves the time to start.

Composer would import the metrics for audio, MosaicML's cloud client, peft and the models of transformers. Here a
package that gathers names from its modules imports each when it is first asked for, so nothing is missing.
"""

import ast
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGES = {
    "composer.algorithms",
    "composer.callbacks",
    "composer.models",
    "mcli",
    "streaming",
    "streaming.base",
    "torchmetrics",
    "torchmetrics.functional",
    "torchmetrics.utilities",
}


def import_lazily() -> None:
    """For the rest of this process. Call it before Composer is imported."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PACKAGES else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """A name that `__init__.py` imports is taken from its own module. Any other makes that file run after all."""
        homes = {
            alias.asname or alias.name: (line.module, alias.name)
            for line in ast.parse(self.get_data(self.path)).body
            if isinstance(line, ast.ImportFrom) and line.module and line.module.startswith(f"{self.name}.")
            for alias in line.names
        }

        def find(name: str) -> Any:
            if name in homes:
                home, original = homes[name]
                setattr(module, name, getattr(import_module(home), original))
            else:
                del module.__getattr__, module.__dir__
                SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        vars(module).update(__getattr__=find, __dir__=lambda: [*vars(module), *homes])
        if self.name == "torchmetrics":  # its own modules ask for this while they are imported
            vars(module)["_logger"] = logging.getLogger(self.name)
