"""The options that a component takes, read from its signature or, to spare the import of torch, from its source."""

import ast
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_STUBS = ("composer.core.algorithm", "composer.core.callback", "typing")


def option_names(target: str | Callable[..., Any]) -> list[str] | None:
    """The argument names of a builder, or of `package.module:name` without importing it. None if it takes any."""
    return _names_in_source(*target.split(":")) if isinstance(target, str) else _names_in_signature(target)


def _names_in_source(module: str, name: str) -> list[str] | None:
    """Read the names from the source. Base classes and imports are followed only within the package."""
    package, *below = module.split(".")
    spec = find_spec(package)
    assert spec and spec.origin
    path = Path(spec.origin).parent.joinpath(*below)
    body = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()).body
    node: Any = next((node for node in body if getattr(node, "name", None) == name), None)
    if node is None or module in _STUBS:
        imports = (node for node in body if isinstance(node, ast.ImportFrom) and str(node.module).startswith(package))
        found = [(str(node.module), a.name) for node in imports for a in node.names if (a.asname or a.name) == name]
        return _names_in_source(*found[0]) if found else []
    if isinstance(node, ast.ClassDef):
        init = next((line for line in node.body if getattr(line, "name", None) == "__init__"), None)
        if init is None:
            inherited = [_names_in_source(module, base.id) for base in node.bases if isinstance(base, ast.Name)]
            if not any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list):
                return next((names for names in inherited if names != []), [])
            fields = [ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
            return [*(name for names in inherited for name in names or ()), *fields]
        node = init
    if node.args.kwarg:
        return None
    return [argument.arg for argument in node.args.args + node.args.kwonlyargs if argument.arg != "self"]


def _names_in_signature(target: Callable[..., Any]) -> list[str] | None:
    parameters = parameters_of(target).values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters if parameter.kind not in VARIADIC]


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(target).parameters) if _function(target) else {}


def _function(target: Callable[..., Any]) -> Any:
    """The function that takes the arguments: the target itself, or its class's `__init__` if it has one."""
    if not inspect.isclass(target):
        return target
    # Composer's base classes, and protocols, have a stub __init__ that would take any option and ignore it.
    inits = (vars(base).get("__init__") for base in target.__mro__)
    return next((init for init in inits if inspect.isfunction(init) and init.__module__ not in _STUBS), None)


def hint_of(target: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    alone = SimpleNamespace(__annotations__={"hint": parameter.annotation})  # so that one bad name spoils no other
    try:
        names = getattr(inspect.unwrap(_function(target)), "__globals__", {})
        return get_type_hints(alone, names, include_extras=True)["hint"]
    except NameError:  # a name that is imported for type checkers only
        return Any
