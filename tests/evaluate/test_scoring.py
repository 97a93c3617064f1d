from dataclasses import replace

import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.evaluate import prefix_cache, score, scoring
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.scoring import encode_choices
from jaxlm.tokenizers import TokenizerConfig, build_tokenizer

SHOTS = "One and one make two. Two and two make four. 三加三等於六。" * 2
CHOICES = ["a", "b", "ab", "abc", "a longer choice than one chunk holds", "貓"]
PAIRS = [(f"{SHOTS}Question {number}{'?' * number}", choice) for number in range(24) for choice in CHOICES]


@pytest.fixture
def fed(monkeypatch):
    """The number of real tokens in each step through the cache."""
    counts, feed = [], prefix_cache._feed
    monkeypatch.setattr(prefix_cache, "_feed", lambda *given: counts.append(given[-1].sum()) or feed(*given))
    return counts


@pytest.mark.parametrize("window", [None, 24])
def test_shared_contexts_score_as_whole_texts_do(window, make_model, plain_log_prob, fed):
    model = make_model(window=window)
    expected = [plain_log_prob(model, *pair) for pair in PAIRS]
    np.testing.assert_allclose([each.log_prob for each in score(model, PAIRS)], expected, atol=1e-3)
    assert 0 < sum(fed) < sum(len(context) for context, _ in PAIRS) / 8


def test_shots_are_fed_once_and_one_token_choices_cost_nothing(model, fed):
    contexts = [SHOTS + chr(65 + number) * 9 for number in range(16)]
    score(model, [(context, choice) for context in contexts for choice in "ABCD"])
    assert sum(fed) == 1 + len(SHOTS.encode()) + 16 * 9


def test_text_and_ids_score_alike(model, plain_log_prob):
    given, rest = model.encode_prompt("The cat"), model.tokenizer.encode(" sleeps")
    *ways, whole = score(model, [("The cat", " sleeps"), (given, rest), ("The cat", rest), "The cat"])
    assert [each.log_prob for each in ways] == pytest.approx(
        [plain_log_prob(model, "The cat", " sleeps")] * 3
    )
    assert whole.log_prob == pytest.approx(plain_log_prob(model, "", "The cat"))
    assert score(replace(model, adds_start=False), ["The cat"]) == [pytest.approx(whole)]
    with pytest.raises(UserError, match="list"):
        score(model, "ab")


def test_a_token_that_joins_context_and_choice_is_scored_for_every_choice():
    tokenizer = build_tokenizer(TokenizerConfig(kind="bpe", vocab_size=259), {"eng_Latn": lambda: ["ab"] * 9})
    pairs = encode_choices(tokenizer, [], "xa", ["b", "c"])
    assert [tuple(map(tokenizer.decode, pair)) for pair in pairs] == [("x", "ab"), ("x", "ac")]


def test_a_killed_evaluation_scores_only_what_is_left(model, make_model, monkeypatch):
    expected, steps, asked = score(model, PAIRS), scoring._score_requests, []

    def die_half_way(model, requests, context):
        asked.append(len(requests))
        for number, finished in enumerate(steps(model, requests, context)):
            if len(asked) == 1 and number == 5:
                raise KeyboardInterrupt
            yield finished

    monkeypatch.setattr(scoring, "_score_requests", die_half_way)
    with pytest.raises(KeyboardInterrupt):
        score(model, PAIRS, journal=(journal := Journal.of(model, "job")))
    journal.path.write_bytes(journal.path.read_bytes()[:-5])
    np.testing.assert_allclose(score(model, PAIRS, journal=Journal.of(model, "job")), expected, atol=1e-3)
    assert 0 < asked[1] < asked[0]
    assert len(Journal.of(model, "job").entries) == len(PAIRS)
    assert not Journal.of(make_model(seed=1), "job").entries
