"""A study from end to end: plan each arm, run its seeds, measure, and write the page."""

from collections.abc import Sequence
from pathlib import Path

from jaxlm.errors import UserError
from jaxlm.report.study import FILES, RESULTS, VERSION, write_study_report
from jaxlm.report.study_results import CONTROL
from jaxlm.run.pipeline import Result
from jaxlm.storage import write_record
from jaxlm.storage.places import place_at
from jaxlm.studies.study.arms import cell_name, plan_arms
from jaxlm.studies.study.config import Size, read_study
from jaxlm.studies.study.gather import gather
from jaxlm.studies.study.parallel import (
    in_measured_languages,
    read_parallel,
    require_round_trip,
    score_parallel,
    sentences,
)
from jaxlm.studies.study.runs import Shared, run_seed
from jaxlm.studies.sweep import MARKER, Cell, claim_folder, run_cells

FIRST_SEEDS = 4
"""Seeds that run before the other sizes. Up to here, each narrows an interval by more than a third."""


def cell_order(sizes: Sequence[Size]) -> dict[str, tuple[str, str, int]]:
    """Each cell's arm, size and seed, by its name, in such an order that a study cut short is still of use.

    The main size's first seeds come first, then the other sizes', and then the rest, seed by seed.
    """
    rounds = sorted(
        (max(place, FIRST_SEEDS - 1), number > 0, place, number, seed)
        for number, size in enumerate(sizes)
        for place, seed in enumerate(size.study.seeds)
    )
    cells = [
        (arm, sizes[number].name, seed)
        for *_, number, seed in rounds
        for arm in [*sizes[number].study.names, *[CONTROL] * sizes[number].study.control]
    ]
    named = {cell_name(*cell): cell for cell in cells}
    if len(named) < len(cells):
        raise UserError("Two arms or sizes would share a folder. Give them names that differ more.")
    return named


def run_study(
    config: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    cell: int | None = None,
    so_far: bool = False,
    trust_code: bool = False,
) -> Result:
    """Run or resume a study. With `cell` it trains one cell only; a last call without it writes the page.

    With `so_far` it trains nothing, and writes the page from the cells that are finished.
    """
    sizes, out, place = read_study(config, overrides, trust_code), str(out), place_at(out)
    study, order = sizes[0].study, cell_order(sizes)
    if so_far and not place.exists(MARKER):
        raise UserError(f"{out} holds no study. Check --out.")
    parallel = read_parallel(study)
    claim_folder(out, list(order), cell)
    test_texts = sentences(parallel)
    arms = {
        (arm.name, size.name): arm for size in sizes for arm in plan_arms(size, out, test_texts, trust_code)
    }
    parallel = in_measured_languages(parallel, study, arms[study.baseline_name, sizes[0].name].plan)
    require_round_trip(list(arms.values()), parallel)
    shared = Shared(out, test_texts, trust_code)

    def run(cell: Cell) -> Result:
        name, size, seed = order[cell.name]
        arm = arms[name, size]
        result = run_seed(arm, seed, shared)
        scores = [
            score_parallel(arm.folder(out, seed, budget), arm, parallel, with_pairs=budget == study.budget)
            for budget in arm.steps
        ]
        return result | {"parallel": scores[0]["scores"]}

    cells = [
        Cell(name, arms[arm, size].config(seed, study.budget)) for name, (arm, size, seed) in order.items()
    ]
    runs = [] if so_far else run_cells(cells, out, cell, run)
    if cell is not None or any("error" in run for run in runs):
        return {"run_dir": str(place), "runs": runs}

    results = gather(list(arms.values()), parallel, out)
    write_record(place.path / RESULTS, "study", VERSION, results)
    findings = write_study_report(results, place.path)
    for name in (RESULTS, *FILES):
        if (place.path / name).exists():
            place.publish(name)
    return {"run_dir": str(place), "runs": runs, "findings": findings, "page": f"{place}/index.html"}
