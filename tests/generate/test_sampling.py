import jax
import numpy as np
import pytest

from jaxlm.generate import GenerationConfig, Sampler
from jaxlm.generate.sampling import penalise, probabilities, sample
from jaxlm.kernels import decoding

ROWS, VOCAB = 4000, 50
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(0, 2, (8, VOCAB)).astype(np.float32)
HISTORY = RANDOM.integers(VOCAB, size=(8, 12))
SEEN = np.eye(VOCAB, dtype=bool)[HISTORY].any(axis=1)

distribution = jax.jit(lambda sampler: probabilities(sampler, penalise(sampler, LOGITS, SEEN)))
jitted_sample = jax.jit(sample)


def sampler(**settings):
    return Sampler.create(GenerationConfig(**{"temperature": 1} | settings), VOCAB)


def draws(positions=0, **settings):
    """Many rows with the same logits."""
    logits, seen = np.tile(LOGITS[0], (ROWS, 1)), np.zeros((ROWS, VOCAB), bool)
    return np.asarray(jitted_sample(sampler(**settings), logits, seen, np.full(ROWS, positions)))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"min_p": 1},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"repetition_penalty": 1.3, "temperature": 1.8, "top_k": 20, "top_p": 0.9, "min_p": 0.15},
    ],
    ids=str,
)
def test_the_distribution_equals_that_of_transformers_processors(transformers, settings):
    import torch

    config = GenerationConfig(**{"temperature": 1} | settings)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)),
            transformers.TemperatureLogitsWarper(float(config.temperature)),
            transformers.TopKLogitsWarper(config.top_k or VOCAB),
            transformers.TopPLogitsWarper(config.top_p),
            transformers.MinPLogitsWarper(config.min_p),
        ]
    )
    expected = processors(torch.tensor(HISTORY), torch.tensor(LOGITS)).softmax(-1).numpy()
    ours = np.asarray(distribution(sampler(**settings)))
    np.testing.assert_array_equal(ours > 0, expected > 0)
    np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_accelerators_get_the_same_tokens_from_a_program_with_no_branch_or_loop(monkeypatch):
    arguments = LOGITS, SEEN, np.arange(8)
    cases = [{"temperature": 0}, {"top_k": 7, "top_p": 0.8, "temperature": 2}]
    expected = [jitted_sample(sampler(**settings), *arguments).tolist() for settings in cases]
    kept = distribution(sampler(**cases[1]))
    monkeypatch.setattr(decoding, "CPU", decoding.ACCELERATOR)
    for settings, tokens in zip(cases, expected, strict=True):
        lowered = jax.jit(lambda *arguments: sample(*arguments)).lower(sampler(**settings), *arguments)
        assert "stablehlo.case" not in lowered.as_text()
        assert lowered.compile()(sampler(**settings), *arguments).tolist() == tokens
    found = jax.jit(lambda sampler: probabilities(sampler, penalise(sampler, LOGITS, SEEN)))
    assert "while" not in found.lower(sampler(**cases[1])).as_text()
    np.testing.assert_allclose(found(sampler(**cases[1])), kept, atol=1e-6)


def test_draws_follow_the_distribution():
    expected = np.asarray(distribution(sampler(temperature=1.5, top_k=6)))[0]
    shares = np.bincount(draws(temperature=1.5, top_k=6), minlength=VOCAB) / ROWS
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / ROWS)).all()


def test_a_draw_depends_on_seed_and_position():
    assert (draws() == draws()).all()
    assert (draws() != draws(seed=1)).mean() > 0.5
    assert (draws() != draws(positions=1)).mean() > 0.5


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-30}, {"temperature": 1e-40}, {"top_p": 1e-60}],
    ids=str,
)
def test_settings_that_leave_one_token_are_greedy(settings):
    assert (draws(**settings) == LOGITS[0].argmax()).all()
