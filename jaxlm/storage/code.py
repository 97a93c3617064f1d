"""Fingerprints of users' own code, so that what it made is not reused after an edit."""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from jaxlm.config import import_object
from jaxlm.errors import UserError
from jaxlm.storage.fingerprints import fingerprint

INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]

_imported: dict[str, tuple[ModuleSpec, str]] = {}


def code_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """Fingerprint the named objects' modules, and all of the user's own that those import.

    Comments and layout do not count. It imports them, so check the trust first.
    """
    found: dict[str, str] = {}
    for name in names:
        named, module = import_object(name), name.partition(":")[0]
        if module == "__main__" and not hasattr(sys.modules[module], "__file__"):
            found[f"{name} in the notebook"] = fingerprint(_notebook_source(named, set()))
        _add_module(module, module.partition(".")[0], found)
    return found


def _notebook_source(value: Any, seen: set[int]) -> Any:
    """The syntax of a notebook's class or function, and of the functions, classes and constants it uses."""
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        return [_notebook_source(each, seen) for each in value]
    if id(value) in seen or getattr(value, "__module__", None) != "__main__":
        return None
    seen.add(id(value))
    if isinstance(value, type):
        members = [item for item in vars(value).items() if callable(item[1]) or not item[0].startswith("_")]
        return _notebook_source((*value.__bases__, *members), seen)
    function = inspect.unwrap(value)
    if not inspect.isfunction(function):
        return None
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # Python's prompt keeps no source
        return None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    used = tuple(map(function.__globals__.get, sorted(names.difference(function.__code__.co_varnames))))
    return [_syntax(tree), _notebook_source(used, seen)]


def _add_module(name: str, package: str, found: dict[str, str]) -> None:
    top = name.partition(".")[0]
    if name in found or top == "jaxlm" or (top != package and not _is_users(top)):
        return
    spec = _find(name)
    if not (spec and (spec.origin or "").endswith(".py")):
        return
    tree = ast.parse(Path(str(spec.origin)).read_bytes())
    found[name] = fingerprint(_syntax(tree))
    _require_current(spec, found[name])
    for imported in _imports(tree, spec.parent):
        _add_module(imported, package, found)


def _find(name: str) -> ModuleSpec | None:
    if name == "__main__":  # a script has no spec, and a notebook no file either
        return ModuleSpec(name, None, origin=getattr(sys.modules[name], "__file__", None))
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):  # `from module import function` names no module
        return None


def _is_users(package: str) -> bool:
    spec = _find(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and not any(map(Path(place).is_relative_to, INSTALLED)) for place in places)


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _syntax(node: Any) -> Any:
    """As `ast.dump`, without the empty fields that each Python version adds."""
    if isinstance(node, ast.AST):
        fields = {key: _syntax(value) for key, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return list(map(_syntax, node)) if isinstance(node, list) else ascii(node)


def _require_current(spec: ModuleSpec, source: str) -> None:
    """Refuse a module that was edited after its import, since Python still runs the old code."""
    first_spec, first_source = _imported.get(spec.name, (None, None))
    if spec is first_spec and source != first_source:
        raise UserError(
            f"{spec.origin} has been edited since Python imported it. Restart Python, or reload the module."
        )
    _imported[spec.name] = spec, source
