"""A study's intervals and verdicts, beside textbook ones and in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from jaxlm.report.study_statistics import ALPHA, Estimate, holm


def simulated_change(rng, seeds, seed_noise, document_noise, change=0.0, documents=60):
    """Bits of two arms. Documents are skewed in length, and each suits one arm a little better."""
    lengths = rng.lognormal(8, 0.6, documents)

    def bits():
        by_seed, by_document = rng.normal(0, seed_noise, (seeds, 1)), rng.normal(0, document_noise, documents)
        return lengths * (1 + by_seed + by_document + rng.normal(0, 0.005, (seeds, documents)))

    own, baseline = (1 + change) * bits(), bits()
    return Estimate.ratio(own - baseline, baseline)


def test_with_one_source_of_noise_it_is_the_paired_t_test():
    own, other = np.array([1.0, 1.2, 1.1, 1.4]), np.array([1.3, 1.9, 1.5, 1.6])
    expected = stats.ttest_rel(own, other)
    low, high = expected.confidence_interval()
    for documents in (1, 5):
        estimate = Estimate.ratio(np.outer(own - other, np.ones(documents)), np.ones((4, documents)))
        assert estimate.margin() == pytest.approx((high - low) / 2)
        assert estimate.p_value == pytest.approx(expected.pvalue)


def test_seeds_that_agree_do_not_hide_the_noise_between_documents():
    differences = np.random.default_rng(0).choice([-1.0, 1.0], 200)
    estimate = Estimate.ratio(np.tile(differences, (3, 1)), np.ones((3, 200)))
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    assert estimate.margin() == pytest.approx((high - low) / 2)


def test_holms_steps():
    class Known:
        def __init__(self, p_value):
            self.p_value = p_value

    adjusted = holm({name: Known(p) for name, p in zip("abcd", (0.01, 0.04, 0.03, 0.005), strict=True)})
    assert adjusted == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06, "d": 0.02})


@pytest.mark.parametrize(
    ("seeds", "seed_noise", "document_noise"),
    [(2, 0.005, 0.02), (3, 0.02, 0.0), (5, 0.0, 0.03), (4, 0.003, 0.02)],
)
def test_intervals_cover_and_families_rarely_hold_a_false_call(seeds, seed_noise, document_noise):
    rng = np.random.default_rng(0)
    families = [
        {index: simulated_change(rng, seeds, seed_noise, document_noise) for index in range(6)}
        for _ in range(200)
    ]
    covered = np.mean([abs(each.value) <= each.margin() for family in families for each in family.values()])
    assert 0.935 <= covered <= 0.999
    assert np.mean([min(holm(family).values()) < ALPHA for family in families]) <= 0.075  # 5%, in 200 draws


def test_the_detectable_difference_is_found_about_four_times_in_five():
    rng, design, comparisons = np.random.default_rng(0), (5, 0.005, 0.02), 24
    smallest = np.median([simulated_change(rng, *design).detectable(comparisons) for _ in range(200)])

    def power(change):
        estimates = [simulated_change(rng, *design, change) for _ in range(400)]
        return np.mean([abs(each.value) > each.margin(ALPHA / comparisons) for each in estimates])

    assert power(smallest / 2) < 0.4
    assert 0.75 <= power(smallest) <= 0.95
