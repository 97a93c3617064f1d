"""What a study found, in plain sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

from matplotlib.ticker import EngFormatter

from jaxlm.report.study_results import AVERAGE, Panel, Row, StudyResults, Tested, name_of
from jaxlm.report.study_statistics import ALPHA, POWER, Estimate
from jaxlm.report.study_tasks import TaskResults, task_name

MOST_EPOCHS = 4
_VERDICTS = {
    "better": "better in",
    "worse": "worse in",
    "within noise": "within the noise in",
    "untested": "untested, with one seed, in",
}
_GAPS = {
    "shrinks": "shrinks in",
    "grows": "grows in",
    "reverses": "changes sign in",
    "improves": "moves in its favour in",
    "worsens": "moves against it in",
    "within noise": "shows no clear trend in",
    "untested": "is untested, with one seed, in",
}


def findings(results: StudyResults, tasks: TaskResults) -> list[str]:
    main, other = results.main, results.other_budget
    found = [_winner(main), *([_winner(other)] if other else []), _fairness(results)]
    found += [_against_baseline(results, arm) for arm in main.compared]
    found += [_with_size(results, arm) for arm in main.compared if results.trends]
    found += [*_tasks(tasks), *_power(main), *_trend_power(results)]
    found += [*_control(results, tasks), _other_quantity(main)]
    if (removed := results.stored["parallel"].get("removed")) and any(removed.values()):
        found.append(
            f"The test text was kept out of training: {removed['documents']:,} document(s) that held "
            f"some were left out, and {removed['trimmed']:,} trimmed."
        )
    return found


def cautions(results: StudyResults) -> list[str]:
    stored, found = results.stored, []
    parallel, only_a_demonstration = (
        stored["parallel"],
        "This shows how a study works; publish no figure from it.",
    )
    if parallel["also_trained_on"]:
        found.append(
            f"The models or a tokenizer learnt from {parallel['name']}, on which they are also compared. "
            + only_a_demonstration
        )
    elif parallel["name"] == "sample":
        found.append(f"The sample is model-written. {only_a_demonstration}")
    if seen := {row["task"] for row in stored["tasks"] if row["trained_on"]}:
        found.append(
            f"The models trained on some of {listed(sorted(seen))}, so those scores may be too good."
        )
    if lossy := {row["task"] for row in stored["tasks"] if row.get("lossy")}:
        found.append(
            f"A tokenizer loses text of {listed(sorted(lossy))}, so those scores do not compare the models."
        )
    if uneven := _held_out_differs(stored["scores"]):
        found.append(
            f"The models did not all hold out the same text in {listed(map(name_of, uneven))}, "
            "so their held-out bits per byte do not compare."
        )
    if (epochs := max(arm["most_epochs"] for arm in stored["arms"])) > MOST_EPOCHS:
        found.append(
            f"The models read some text {epochs:.1f} times, and may have learnt it by heart. "
            "Give more text, or lower the budget or data.temperature."
        )
    if results.main.bits(results.baseline, AVERAGE).shape[1] == 1:
        found.append("There is no score for each document, so intervals cover only the seeds.")
    if stored["cells_left"]:
        found.append(f"The study is unfinished: {stored['cells_left']:,} of its cells are not counted here.")
    return found


def _held_out_differs(scores: Iterable[Row]) -> list[str]:
    sizes = defaultdict(set)
    for row in scores:
        if row["corpus"] == "held-out":
            sizes[row["size"], row["language"]].add(row["bytes"])
    return sorted({language for (_, language), found in sizes.items() if len(found) > 1})


def _winner(panel: Panel) -> str:
    results = panel.study
    bits = {arm: panel.bits_per_sentence(arm).mean for arm in [results.baseline, *panel.compared]}
    best, *rivals = sorted(bits, key=bits.__getitem__)

    def is_beaten(rival: str) -> bool:
        if results.baseline in (best, rival):
            return panel.changes[rival if best == results.baseline else best, AVERAGE].is_shown
        # As strictly as any other comparison, and any two might have come first.
        comparisons = max(len(panel.changes), math.comb(len(bits), 2))
        return panel.change(best, AVERAGE, against=rival).p_value * comparisons < ALPHA

    rival = min(rivals, key=is_beaten)  # a noisy arm further back may be unbeaten though the next is beaten
    gap = panel.change(best, AVERAGE, against=rival)
    if not gap.is_tested:
        verdict, noise = f"{best} leads, untested", "One seed does not show how large the noise is: run more."
    elif is_beaten(rival):
        verdict, noise = f"{best} gives the best model", f"That gap, {spell(gap)}, is beyond the noise."
    else:
        verdict = f"no {results.noun} clearly gives the best model"
        noise = f"That gap, {spell(gap)}, is within the noise, allowing for the number of comparisons."
    return (
        f"At equal {panel.budget} ({SPELLERS[panel.budget](panel.arms[best])}), {verdict}. On average over "
        f"{len(results.languages)} languages, a sentence takes {bits[best]:.1f} bits with {best}, "
        f"and {bits[rival]:.1f} with {'the next, ' * (rival == rivals[0])}{rival}. {noise}"
    )


def _fairness(results: StudyResults) -> str:
    fairest, *others = sorted([results.baseline, *results.main.compared], key=results.token_gap)
    gaps = listed(f"{results.token_gap(name):.2f}× with {name}" for name in others)
    return (
        f"The fairest in tokens is {fairest}: its costliest language needs "
        f"{results.token_gap(fairest):.2f}× the tokens of its cheapest, against {gaps}."
    )


def _against_baseline(results: StudyResults, arm: str) -> str:
    def at(panel: Panel) -> str:
        verdicts = {language: panel.changes[arm, language].verdict for language in results.languages}
        average = _judged(panel.changes[arm, AVERAGE])
        return f"At equal {panel.budget} it is {_by_verdict(verdicts, _VERDICTS)}. On average: {average}."

    cache, time = (
        results.mean_cost(arm, key) / results.mean_cost(results.baseline, key)
        for key in ("kv_bytes_per_sentence", "decode_seconds_per_sentence")
    )
    return (
        f"Against {results.baseline}, {arm} takes {cache:.2f}× the cache and {time:.2f}× the decode time. "
        + " ".join(at(panel) for panel in (results.main, results.other_budget) if panel)
    )


def _with_size(results: StudyResults, arm: str) -> str:
    gaps = {language: results.gap_with_size(arm, language) for language in results.languages}
    smallest, largest = results.sizes[0], results.sizes[-1]
    first, last = (spell(panel.changes[arm, AVERAGE].estimate) for panel in (smallest, largest))
    return (
        f"From {smallest.parameters:,} to {largest.parameters:,} parameters, {arm}'s average change "
        f"goes from {first} to {last}. Each doubling moves it by {_judged(results.trends[arm, AVERAGE])}. "
        f"Its gap to the baseline {_by_verdict(gaps, _GAPS)}."
    )


def _tasks(tasks: TaskResults) -> Iterator[str]:
    if tasks.rows:
        count = len(tasks.rows) // len(tasks.panel.arms)
        verdicts = [row["against_baseline"] for row in tasks.rows if row["tokenizer"] in tasks.panel.compared]
        yield (
            f"Of {count + len(tasks.at_chance)} tasks and sets of pairs, {count} can compare the arms. "
            f"Of {len(verdicts)} comparisons with the baseline there, "
            f"{verdicts.count('better')} came out better and {verdicts.count('worse')} worse."
        )
    elif tasks.at_chance:
        yield "No model is shown to be above chance on any task or pairs, so those cannot compare the arms."


def _power(panel: Panel) -> Iterator[str]:
    if len(panel.seeds) > 1:
        margins = [each.estimate.margin() for each in panel.by_language()]
        smallest = [each.detectable for each in panel.by_language()]
        yield (
            f"With {len(panel.seeds)} seeds, a language's change is known to ±{median(margins):.1%} at the "
            f"median, and ±{max(margins):.1%} at worst. The smallest difference that this design finds "
            f"{POWER:.0%} of the time, among {len(panel.changes)} comparisons, is {median(smallest):.1%} at "
            f"the median, and {max(smallest):.1%} at worst."
        )


def _trend_power(results: StudyResults) -> Iterator[str]:
    trends = [each for (_, language), each in results.trends.items() if language is not AVERAGE]
    if trends and trends[0].estimate.is_tested:
        smallest = [each.detectable for each in trends]
        yield (
            f"The trends rest on {len(trends[0].estimate.influence)} seeds. The smallest that this design "
            f"finds {POWER:.0%} of the time is {median(smallest):.1%} for each doubling at the median, "
            f"and {max(smallest):.1%} at worst."
        )


def _control(results: StudyResults, tasks: TaskResults) -> Iterator[str]:
    changes: dict[str | None, Tested] = {
        language: each for (arm, language), each in results.main.changes.items() if arm == results.control
    }
    if changes and len(results.main.seeds) > 1:
        different = [name_of(language) for language, each in changes.items() if each.is_shown]
        different += [
            task_name(row["task"], row["language"])
            for row, change in zip(tasks.rows, tasks.changes, strict=True)
            if row["tokenizer"] == results.control and change and change.is_shown
        ]
        verdict = (
            f"is called different in {listed(different)}: distrust these verdicts"
            if different
            else "is not called different anywhere"
        )
        yield (
            f"The control, which is {results.baseline} with other seeds, {verdict}. "
            f"Its average change is {spell(changes[AVERAGE].estimate)}."
        )


def _other_quantity(panel: Panel) -> str:
    other = "compute" if panel.budget == "text" else "text"
    arms = [panel.study.baseline, *panel.compared]
    spent = listed(f"{SPELLERS[other](panel.arms[name])} for {name}" for name in arms)
    return f"At equal {panel.budget}, the {other} is {spent}."


def _by_verdict(verdicts: Mapping[str, str], words: Mapping[str, str]) -> str:
    parts = []
    for verdict, phrase in words.items():
        if names := [name_of(language) for language, each in verdicts.items() if each == verdict]:
            parts.append(f"{phrase} {'every language' if len(names) == len(verdicts) else listed(names)}")
    return "; ".join(parts)


def _judged(tested: Tested) -> str:
    """An interval may miss zero though Holm's correction does not let the change stand."""
    if tested.verdict != "within noise":
        return spell(tested.estimate)
    if abs(tested.estimate.value) <= tested.estimate.margin():
        return f"{spell(tested.estimate)}, within the noise"
    return (
        f"{spell(tested.estimate)}, not shown among {tested.family} comparisons (p = {tested.adjusted_p:.2f})"
    )


def spell(estimate: Estimate, style: str = ".1%") -> str:
    margin = f" ± {estimate.margin():{style}}" if estimate.is_tested else ""
    return f"{estimate.value:+{style}}".replace("-", "−") + margin


def spell_text(arm: Mapping[str, Any]) -> str:
    return EngFormatter("B")(float(f"{arm['text_bytes']:.3g}"))


def spell_flops(arm: Mapping[str, Any]) -> str:
    return EngFormatter("FLOP")(float(f"{arm['flops']:.3g}"))


SPELLERS = {"text": spell_text, "compute": spell_flops}


def listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last
