"""TOML files and `section.key=value` overrides, merged into one table of settings."""

import difflib
import functools
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.config import SHIPPED, Trust, read_toml, require_trust
from jaxlm.errors import UserError
from jaxlm.run.code import named_code
from jaxlm.run.config import RunConfig

Settings = dict[str, Any]

BUDGETS = {"study": ("text_bytes", "flops"), "train": ("steps", "tokens", "epochs")}
PATH_KEYS = (
    *("files", "base", "store", "name", "extend", "balance_on", "premium_on", "parallel", "template"),
    *("pairs", "tasks", "wording", "terms", "include_path", "teacher"),
)


def read_config(
    config: RunConfig | str | Path, overrides: Sequence[str] = (), *, trust_code: Trust = False
) -> RunConfig:
    """Read a config by its path or shipped name, with overrides such as `train.steps=100`."""
    settings = read_settings(config, overrides, trust_code=trust_code)
    if kind := next((kind for kind in ("sweep", "study") if kind in settings), None):
        raise UserError(f"{config} is a {kind}, not one run. Use run_{kind}, or name one of its run folders.")
    return RunConfig.parse(settings)


def read_settings(
    config: RunConfig | str | Path, overrides: Sequence[str] = (), *, trust_code: Trust = False
) -> Settings:
    if isinstance(config, RunConfig):
        settings = config.model_dump(exclude_unset=True)
    else:
        settings = _read_file(find_config(config), (), trust_code)
    # Unsetting goes first, or `model= model.width=8` would keep the rest of the old section.
    unset = [override for override in overrides if not override.partition("=")[2]]
    return merge(merge(settings, parse_overrides(unset)), parse_overrides(overrides))


def parse_overrides(overrides: Sequence[str]) -> Settings:
    return functools.reduce(_merge_tables, map(_parse_override, overrides), {})


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    for path in (beside / Path(name).expanduser(), SHIPPED / f"{name}.toml"):
        if path.is_file():
            return path
    names = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    choices = ", ".join(difflib.get_close_matches(str(name), names, n=1) or names)
    raise UserError(f"There is no config at {name}. Give a TOML file's path, or one of: {choices}.")


def merge(old: Settings, new: Settings) -> Settings:
    """`new` over `old`. None unsets a key, and another tokenizer, objective or budget drops the old one."""
    for name, keys in BUDGETS.items():
        section = new.get(name)
        if isinstance(section, dict) and any(map(section.get, keys)):
            new = new | {name: dict.fromkeys(keys) | section}
    named, before = new.get("objective"), old.get("objective")
    if (
        isinstance(named, dict)
        and isinstance(before, dict)
        and named.get("name", before.get("name")) != before.get("name")
    ):
        old = old | {"objective": {}}
    chosen = new.get("tokenizer")
    if isinstance(chosen, dict) and chosen.keys() & {"name", "kind", "extend"}:
        kept = () if chosen.get("name") else ("vocab_size", "weights", "languages")
        inherited = old["tokenizer"] if isinstance(old.get("tokenizer"), dict) else {}
        if "kind" not in chosen or chosen["kind"] != inherited.get("kind"):
            old = old | {"tokenizer": {key: inherited[key] for key in kept if key in inherited}}
    return _expand(_merge_tables(old, new))


def nest(dotted: str, value: Any) -> Settings:
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def _read_file(path: Path, children: tuple[Path, ...], trust_code: Trust) -> Settings:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Break the circle.")
    settings = read_toml(path)
    parent = settings.pop("extends", None)
    if parent is not None:
        inherited = _read_file(find_config(str(parent), path.parent), (*children, path.resolve()), trust_code)
        settings = merge(inherited, {"note": None} | settings)
    if any((each.parent / "run.json").exists() for each in (path, path.resolve())):  # anyone may have sent it
        require_trust(named_code(settings), trust_code, path)
    return settings


def _parse_override(override: str) -> Settings:
    key, equals, text = override.partition("=")
    if not (key.strip() and equals):
        raise UserError(f"Cannot read the setting {override!r}. Write it like train.steps=100.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has taken a string's quotes
        is_list = text.startswith("[") and text.endswith("]")
        value = [item.strip() for item in text[1:-1].split(",")] if is_list else text or None
    return nest(key.strip(), value)


def _merge_tables(old: Mapping[str, Any], new: Mapping[str, Any]) -> Settings:
    both = [key for key in new if isinstance(old.get(key), dict) and isinstance(new[key], dict)]
    return {**old, **new} | {key: _merge_tables(old[key], new[key]) for key in both}


def _expand(value: Any, key: str = "") -> Any:
    """Drop what is unset, and fill in `$VARIABLES` where a path may stand."""
    if isinstance(value, dict):
        return {name: _expand(each, name) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_expand(each, key) for each in value]
    return os.path.expandvars(value) if key in PATH_KEYS and isinstance(value, str) else value
