"""What differs between the recipe that a checkpoint was saved under, and the one that would resume from it."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from composer_lm.recipe.signatures import parameters_of
from data_tools.common.secrets import could_be, without_secrets

# The weights, the optimizer's state or the place in the data would mean something else under another value of these.
_FIXED = re.compile(
    r"model\.(?!(dropout|attn_implementation)$).*|optimizer\.(name|decay_embeddings|stacked_matrices)|task(\.name)?|max_seq_len|seed"
    r"|global_train_batch_size|train_loader\.(name|drop_last|dataset\.(shuffle.*|num_canonical_nodes|epoch_size))"
)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def is_refused(self) -> bool:
        if self.key == "optimizer.param_groups":  # their settings may change, but not their members
            old, new = ([group["param_str_match"] for group in groups or ()] for groups in (self.old, self.new))
            return old != new
        return bool(_FIXED.fullmatch(self.key))

    def __str__(self) -> str:
        old, new = ("(unset)" if value is None else value for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def changes(saved: dict[str, Any], current: dict[str, Any]) -> list[Change]:
    """The differences between two resolved recipes."""
    unexplained = {change.key for change in _compare("", saved, current) if not could_be(change.old, change.new)}
    shown = _compare("", without_secrets(saved), without_secrets(current))
    return [change for change in shown if change.key in unexplained]


def with_defaults(saved: Any, today: Any) -> Any:
    """The `saved` options, with the default of every option in `today` that has been added since."""
    if isinstance(saved, list) and isinstance(today, list | tuple):
        return [with_defaults(item, today[n] if n < len(today) else None) for n, item in enumerate(saved)]
    if not isinstance(saved, dict):
        return saved
    parts = today if isinstance(today, dict) else getattr(today, "__dict__", {})
    return defaults_of(type(today)) | {key: with_defaults(value, parts.get(key)) for key, value in saved.items()}


def defaults_of(kind: Any) -> dict[str, Any]:
    """The defaults of a section, a dataclass or a component, as a saved recipe would hold them."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        optional = {name: field for name, field in kind.model_fields.items() if not field.is_required()}
        defaults = {name: field.get_default(call_default_factory=True) for name, field in optional.items()}
    else:
        defaults = {name: p.default for name, p in parameters_of(kind).items() if p.default is not p.empty}
        made = [field for field in fields(kind) if field.default_factory is not MISSING] if is_dataclass(kind) else []
        defaults |= {field.name: field.default_factory() for field in made}  # type: ignore[operator]
    return to_jsonable_python(defaults)


def _compare(key: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            if name != "variables":
                yield from _compare(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield Change(key, old, new)
