import json
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats

from jaxlm.intervals import Items, compare_rows, paired_difference


def answers(right, count):
    return Items([1.0] * right + [0.0] * (count - right), [1] * count, is_share=True)


@pytest.mark.parametrize(("right", "count"), [(0, 4), (3, 7), (81, 263), (50, 50)])
def test_a_share_has_wilsons_interval(right, count):
    assert answers(right, count).interval == pytest.approx(
        stats.binomtest(right, count).proportion_ci(method="wilson")
    )


def test_a_mean_of_well_behaved_scores_has_students_interval():
    scores = np.array([1.0, 2, 4, 5] * 8)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert Items(scores.tolist(), [1] * 32).interval == pytest.approx(expected)


def test_intervals_cover_the_truth_for_skewed_documents():
    random = np.random.default_rng(0)
    sizes = random.lognormal(7, 1, 5000)
    bits = sizes * random.lognormal(0.5, 0.2, 5000)
    draws = [Items(bits[each], sizes[each]).interval for each in random.integers(5000, size=(2000, 50))]
    assert 0.92 < np.mean([low <= bits.sum() / sizes.sum() <= high for low, high in draws]) < 0.97


def test_intervals_cover_the_truth_when_long_documents_score_otherwise():
    random = np.random.default_rng(0)
    sizes = random.lognormal(7, 1.1, 5000)
    bits = sizes * (3 - 0.1 * np.log(sizes) + random.normal(0, 0.15, 5000))
    draws = [Items(bits[each], sizes[each]).interval for each in random.integers(5000, size=(2000, 50))]
    assert 0.92 < np.mean([low <= bits.sum() / sizes.sum() <= high for low, high in draws]) < 0.97


def test_copies_of_an_answer_add_no_certainty():
    copied = answers(100, 200).grouped([index // 10 for index in range(200)], "articles")
    assert (len(copied), copied.value) == (20, 0.5)
    assert copied.interval == pytest.approx(answers(10, 20).interval, abs=0.02)


@pytest.mark.parametrize("gained", range(1, 9))
def test_a_few_more_right_answers_are_judged_as_mcnemars_exact_test_would(gained):
    verdict = paired_difference(answers(50 + gained, 100), answers(50, 100)).verdict
    assert verdict == ("better" if stats.binomtest(0, gained).pvalue < 0.05 else "not shown")


def test_a_share_of_a_few_passages_is_as_uncertain_as_one_question_on_each():
    passages = answers(20, 40).grouped([index // 10 for index in range(40)], "articles")
    assert passages.interval == pytest.approx(answers(2, 4).interval)


@pytest.mark.parametrize("right", [11, 12])
def test_a_difference_of_shares_is_never_certain_nor_above_one(right):
    low, high = paired_difference(answers(right, 12), answers(0, 12)).interval
    assert 0 < low < 0.8 and high == 1


def test_pairing_shows_a_gain_that_the_spread_of_documents_hides():
    random = np.random.default_rng(0)
    before = Items(random.uniform(100, 300, 20).tolist(), [100] * 20, higher_is_better=False)
    after = replace(before, totals=(before.totals + random.normal(-2, 1, 20)).tolist())
    assert after.interval[1] > before.value
    assert [paired_difference(*both).verdict for both in ((after, before), (before, after))] == [
        "better",
        "worse",
    ]
    assert asdict(paired_difference(after, after)) == {"value": 0, "interval": [0, 0], "verdict": "unchanged"}


@pytest.mark.parametrize(("count", "verdict"), [(12, "not shown"), (300, "not shown"), (400, "unchanged")])
def test_answers_that_all_tie_leave_room_for_the_next_to_differ(count, verdict):
    found = paired_difference(answers(count // 2, count), answers(count // 2, count))
    most = stats.binomtest(0, count).proportion_ci(method="wilson").high
    assert (found.interval, found.verdict) == (pytest.approx([-most, most]), verdict)


@pytest.mark.parametrize("scores", [[0.0] * 12, [20.0, 60.0] * 6])
def test_translations_that_all_tie_are_not_certain_either(scores):
    chrf = Items(scores, [1] * 12)
    found = paired_difference(chrf, chrf)
    assert found.interval[0] < 0 < found.interval[1] and found.verdict == "not shown"
    assert (chrf.interval is None) == (chrf.value == 0)


@pytest.mark.parametrize(("count", "gains", "losses"), [(12, 0.1, 0), (30, 0.05, 0.01), (100, 0.15, 0.05)])
def test_a_difference_of_answers_is_covered_though_most_of_them_tie(count, gains, losses):
    covered = []
    for won, lost, tied in np.random.default_rng(0).multinomial(
        count, [gains, losses, 1 - gains - losses], 1000
    ):
        other = replace(answers(0, count), totals=[0.0] * won + [1.0] * lost + [0.0] * tied)
        low, high = paired_difference(answers(won, count), other).interval
        covered.append(low <= gains - losses <= high)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize(
    ("change", "noise", "verdict"),
    [
        (0.003, 0.001, "unchanged"),
        (-0.003, 0.001, "unchanged"),
        (0.003, 0.03, "not shown"),
        (0.009, 0.01, "worse"),
        (-0.02, 0.001, "better"),
    ],
)
def test_a_change_is_unchanged_when_two_one_sided_tests_put_it_within_a_percent(change, noise, verdict):
    changes = change + noise * np.array([1, -1] * 10)
    before = Items([200.0] * 20, [100] * 20, higher_is_better=False)
    after = replace(before, totals=(200 * (1 + changes)).tolist())
    tests = [
        stats.ttest_1samp(changes, end, alternative=side)
        for end, side in ((-0.01, "greater"), (0.01, "less"))
    ]
    assert paired_difference(after, before).verdict == verdict
    assert all(test.pvalue < 0.025 for test in tests) == (verdict == "unchanged")


def test_stored_rows_get_no_verdict_unless_they_are_many_and_of_the_same_text():
    def row(items, **more):
        return json.loads(json.dumps({"value": items.value, "items": asdict(items), **more}))

    good, bad = answers(20, 20), answers(0, 20)
    others = [row(bad), row(replace(bad, data="other")), row(bad, lossy_documents=1), {"value": 0}]
    assert [compare_rows(row(good), other)["verdict"] for other in others] == ["better"] + [
        "not comparable"
    ] * 3
    few = compare_rows(row(answers(9, 9)), row(answers(0, 9)))
    assert few == {"against": 0, "difference": 1, "difference_interval": None, "verdict": "too few"}


@pytest.mark.parametrize(
    ("marks", "winning"),
    [
        ({"trained_on": 1.0}, "trained on"),
        ({"trained_on": 0.3, "left_out": 0.3}, "better"),
        ({"trained_on": 0.005}, "better"),
    ],
)
def test_a_model_that_trained_on_the_test_can_only_lose(marks, winning):
    good, bad = ({"value": each.value, "items": asdict(each)} for each in (answers(20, 20), answers(0, 20)))
    assert compare_rows(good | marks, bad)["verdict"] == winning
    assert compare_rows(bad, good | marks)["verdict"] == winning.replace("better", "worse")
    assert compare_rows(bad | marks, good)["verdict"] == "worse"
    assert compare_rows(good, bad | marks)["verdict"] == "better"


def test_pseudo_values_of_a_mean_are_the_scores_themselves():
    scores = np.random.default_rng(0).normal(size=20)
    assert Items.of_statistic(lambda kept: scores[kept].mean(), range(20), "").totals == pytest.approx(scores)


def test_a_statistic_of_wild_scale_keeps_its_value():
    assert Items.of_statistic(lambda kept: 10.0 ** (100 / len(kept)), range(2), "").value == 1e50


def test_intervals_need_no_jax():
    code = "import sys, jaxlm.intervals, jaxlm.report.card_tables; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
