"""Users' own code in a run: where settings name it, and whether it has been edited."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxlm.storage import code

CODE_KEYS = re.compile(
    r"\.(model\.(attention|block|parts\..+\.code)|optimizer\.name|train\.(loss|trackers)|evaluate\.custom"
    r"|prepare\.filters)$"
)
OBJECTIVE_CODE = re.compile(r"\.objective\.[^=]+=[^\W\d][\w.]*:[^\W\d][\w.]*$")
"""An objective's options are its own, so any that reads as `module:object` counts, such as a reward."""
TASK_CODE = re.compile(r"\.evaluate\.(include_path=.+|run_generated_code=.+|tasks=.+\.ya?ml)$", re.I)
"""Tasks of lm-evaluation-harness can bring code too."""

_last_fingerprints: dict[str, str] = {}


def named_code(settings: Any, key: str = "") -> Iterator[str]:
    """Every `module:object` that the settings would import, those in a sweep's lists included."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from named_code(value, f"{key}.{name}")
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from named_code(value, key)
    elif isinstance(settings, str) and _is_code(key, settings):
        yield settings
    elif settings and TASK_CODE.search(f"{key}={settings}"):
        yield f"of {key[1:]}={settings}"


def _is_code(key: str, value: str) -> bool:
    return bool((":" in value and CODE_KEYS.search(key)) or OBJECTIVE_CODE.search(f"{key}={value}"))


def code_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """As `storage.code`'s. If a module was edited and reloaded, JAX forgets its traces of the old code."""
    found = code.code_fingerprints(names)
    if edited_modules(_last_fingerprints, found):
        jax.clear_caches()
    _last_fingerprints.update(found)
    return found


def edited_modules(stored: dict[str, str] | None, current: dict[str, str]) -> list[str]:
    """The modules whose fingerprints differ. One that only one side knows does not count."""
    return [name for name, known in (stored or {}).items() if current.get(name, known) != known]
