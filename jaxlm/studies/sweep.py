"""Hyperparameter sweeps: a grid of runs from one config, whose `[sweep]` lists values for any keys."""

import functools
import itertools
import json
import math
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxlm.errors import UserError
from jaxlm.model import check_parts
from jaxlm.progress import console
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import Settings, merge, nest, parse_overrides, read_settings
from jaxlm.run.folder import PREPARED
from jaxlm.run.pipeline import Result, run_config
from jaxlm.storage import fingerprint, read_record, write_record
from jaxlm.storage.places import place_at

MARKER, VERSION = "sweep.json", 1
MAX_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    name: str
    """Its folder's name, which spells the cell's values so that a grid may grow without moving a run."""
    config: RunConfig


def run_sweep(
    config: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    cell: int | None = None,
    trust_code: bool = False,
) -> Result:
    """Run every cell that is not finished, or only number `cell`. A failed cell has an `error` in `runs`."""
    cells = sweep_cells(config, overrides, trust_code)
    claim_folder(out, [each.name for each in cells], cell)
    run = functools.partial(run_cell, out, trust_code=trust_code)
    return {"run_dir": str(place_at(out)), "runs": run_cells(cells, out, cell, run)}


def sweep_cells(config: str | Path, overrides: Sequence[str] = (), trust_code: bool = False) -> list[Cell]:
    """The grid's cells, the last key varying fastest. A key that an override sets is not varied."""
    settings, typed = read_settings(config, overrides, trust_code=trust_code), parse_overrides(overrides)
    grid, _ = settings.pop("sweep", {}), typed.pop("sweep", None)
    variants = grid.pop("variant", {}) if isinstance(grid, dict) else None
    if not isinstance(variants, dict):
        raise UserError("[sweep] must be a table of lists, as in train.seed = [0, 1, 2].")
    pinned = {key for key, _ in _leaves(typed)}
    axes = [[(label(name), changes) for name, changes in variants.items()]] if variants else []
    for key, values in _leaves(grid):
        if not isinstance(values, list) or not values:
            raise UserError(f"sweep.{key} must list its values, as in [1, 2, 3].")
        if key not in pinned:
            axes.append([(f"{key}={label(value)}", nest(key, value)) for value in values])
    if math.prod(map(len, axes)) > MAX_CELLS:
        raise UserError(f"The sweep has more than {MAX_CELLS:,} cells. Vary fewer keys.")

    cells: list[Cell] = []
    first_with: dict[str, str] = {}
    for choices in itertools.product(*axes):
        name = ",".join(name for name, _ in choices) or "run"
        if not all(isinstance(changes, dict) for _, changes in choices):
            raise UserError(f"sweep.variant.{name} must be a table of settings, as in model.width = 64.")
        try:
            changed = functools.reduce(merge, [*(changes for _, changes in choices), typed], settings)
            cells.append(Cell(name, RunConfig.parse(changed)))
            check_parts(cells[-1].config.model)
        except UserError as error:
            raise UserError(f"In the sweep's cell {name}: {error}") from None
        twin = first_with.setdefault(cells[-1].config.model_dump_json(exclude_unset=True), name)
        if twin != name:
            raise UserError(
                f"The cells {twin} and {name} have the same settings. "
                "Remove one, or the override or key that undoes their difference."
            )
    return cells


def claim_folder(out: str | Path, names: Sequence[str], cell: int | None) -> None:
    """Mark the folder as a sweep's, once the cells have proved sound."""
    if jax.process_count() > 1:
        raise UserError("Each cell of a sweep or study runs on one host. Spread them out with --cell.")
    if cell is not None and not 0 <= cell < len(names):
        raise UserError(f"There is no cell {cell}. The {len(names)} cells count from 0.")
    name, uses = Counter(map(str.casefold, names)).most_common(1)[0]
    if uses > 1:
        raise UserError(f"Two cells would share the folder {name}. List each value once.")
    place = place_at(out)
    foreign = set() if place.exists(MARKER) else set(place.names()) - {PREPARED}
    if foreign:
        raise UserError(f"{out} is not a sweep's folder, but holds {min(foreign)}. Choose another --out.")
    if place.exists(MARKER):  # a file of that name may be the user's own
        read_record(place.fetch(MARKER), "sweep", VERSION)
    write_record(place.path / MARKER, "sweep", VERSION, {"cells": names})
    place.publish(MARKER)


def run_cell(out: str | Path, cell: Cell, trust_code: bool = False) -> Result:
    return run_config(cell.config, f"{out}/{cell.name}", trust_code=trust_code, prepared=f"{out}/{PREPARED}")


def run_cells(
    cells: Sequence[Cell], out: str | Path, only: int | None, run: Callable[[Cell], Result]
) -> list[Result]:
    results = []
    for index, cell in enumerate(cells):
        if only not in (None, index):
            continue
        console.print(f"Cell {index} ({index + 1} of {len(cells)}): {cell.name}")
        try:
            result = run(cell)
        except Exception as error:  # running out of memory, or a fault in the user's code, ends one cell only
            if not isinstance(error, UserError):
                traceback.print_exc()
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            result = {"run_dir": f"{place_at(out)}/{cell.name}", "step": None, "val_loss": None}
            result["error"] = cause.partition("\n")[0]
            console.print(f"It failed: {result['error']}")
        results.append({"cell": index, "name": cell.name} | result)
        jax.clear_caches()
    return results


def label(value: Any) -> str:
    """A value as part of a folder's name. One that cannot be spelt in full ends in its hash."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if re.fullmatch(r"\w[\w.+-]{0,39}", text) and text != PREPARED:
        return text
    return re.sub(r"\W+", "-", text).strip("-")[-24:] + "-" + fingerprint(text)[:6]


def _leaves(table: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
