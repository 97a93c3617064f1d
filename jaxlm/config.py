"""What every package's config class shares."""

import difflib
import importlib
import os
import re
import sys
import tomllib
import traceback
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jaxlm.errors import UserError

_PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
"""A list of strings, where one may stand alone."""
Trust = bool | Collection[str | None]
"""All code, none, or the `module:object` names that are trusted."""

_users_packages: set[str] = set()


class Config(BaseModel):
    """Frozen and hashable, so that it can be a static argument of `jax.jit`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate what a user typed. The first mistake becomes one line that names its key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            mistake = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            path, reason = (
                [str(part) for part in mistake["loc"]],
                mistake["msg"].removeprefix("Value error, "),
            )
            key = ".".join(filter(None, [section, *path])) or "settings"
            if mistake["type"] == "extra_forbidden":
                raise UserError(f"Unknown key {key}. {_suggest(path, cls.dotted_keys())}") from None
            found = "" if isinstance(mistake["input"], Mapping) else f" = {mistake['input']!r}"
            raise UserError(f"Bad {key}{found}: {reason.rstrip('.')}.") from None

    def non_defaults(self, *ignored: str) -> dict[str, Any]:
        """What a fingerprint takes of a config, so that a key added later, at its default, changes none."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))

    @classmethod
    def dotted_keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Config):
                    keys += [f"{name}.{key}" for key in kind.dotted_keys()]
        return keys


def _suggest(path: Sequence[str], keys: Sequence[str]) -> str:
    siblings = {key.split(".")[-1]: key for key in keys if key.split(".")[:-1] == path[:-1]}
    misplaced = [key for key in keys if key.split(".")[-1] == path[-1]]
    similar = misplaced or [
        siblings[name] for name in difflib.get_close_matches(path[-1].lower(), siblings, n=1)
    ]
    return f"Did you mean {' or '.join(similar)}?" if similar else f"Choose from {', '.join(siblings)}."


def is_user_code(name: str) -> bool:
    return ":" in name


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not UTF-8 TOML ({error}). Mend it; strings need quotes.") from error


def require_trust(names: Iterable[str], trust_code: Trust, sender: object) -> None:
    """Code that a stored file names is imported only on the user's word, since anyone may have sent it."""
    for name in names:
        if trust_code is not True and name not in (trust_code or ()):
            raise UserError(
                f"{sender} imports the code {name}. "
                "If you trust it, say so with --trust-code, or trust_code=True in Python."
            )


def import_object(name: str) -> Any:
    """The object called `module:object`, from an installed package or the working directory.

    An error inside the module is the user's to debug, so it keeps its traceback.
    """
    if not re.fullmatch(r"\w[\w.-]*:\w+", name):
        raise UserError(f"Cannot import {name}. Write it as module:object, with no folder and no .py.")
    module_name, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    _users_packages.add(module_name.partition(".")[0])
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"Cannot import {name} ({error}). Work in the folder that holds it, or put that on PYTHONPATH."
        ) from error
    if not hasattr(module, attribute):
        raise UserError(f"Cannot import {name}: {module_name} has no {attribute}. Check the name.")
    return getattr(module, attribute)


def is_from_user_code(error: BaseException) -> bool:
    """Whether it was raised under a module that `import_object` brought in."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.partition(".")[0] in _users_packages - {"jaxlm", "__main__"} for name in modules)
