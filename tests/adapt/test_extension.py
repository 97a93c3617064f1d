"""Distilling a model from its base across two tokenizations, and the fit of its head."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxlm
from jaxlm.adapt.extension import _batches, distil
from jaxlm.adapt.head_fit import BACK_OFF, continuations, fit_head
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.storage.places import place_at
from jaxlm.train import TrainConfig
from jaxlm.train.cache import RunCache
from jaxlm.train.meter import Meter

PIECES = {8: [1, 2], 9: [1, 3], 10: [4, 5, 6]}
SHAPE = {"vocab_size": 11, "context": 32, "layers": 2, "width": 16, "heads": 2, "tied_head": False}


def extended(**settings):
    config = jaxlm.ModelConfig(**SHAPE, init_std=0.3, **settings)
    return config, grow_vocabulary(jaxlm.init_params(config, jax.random.key(0)), PIECES, 11)


def context(model, folder, **train):
    """As much of a run as a fit needs."""
    config = jaxlm.read_config("adapt", ["base=none", "corpus.files=none"])
    config = config.model_copy(update={"train": TrainConfig(**train)})
    unused = dict.fromkeys(["store", "mixture", "base", "initial", "load", "load_tokenizer"])
    model, cache = jaxlm.LanguageModel(model, {}, None), RunCache(place_at(folder))
    return jaxlm.RunContext(config, make_mesh(MeshConfig()), model=model, cached=cache, **unused)


def snippets(count):
    return np.random.default_rng(0).choice([0, 7, *PIECES], (count, 8)).astype(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_distilling_nears_the_bases_states_and_leaves_old_rows_and_frozen_layers(is_frozen, tmp_path):
    config, params = extended(remat=not is_frozen)
    names = flatten_dict(params, sep="/")
    frozen = frozenset(name for name in names if is_frozen and name.startswith("layer_"))
    fitted, _ = distil(context(config, tmp_path), config, params, frozen, PIECES, snippets(600))

    wanted = jaxlm.model.hidden_states(config, params, np.array([[0, 1, 2, 7, 4, 5, 6, 1, 3]]))[0][
        0, [2, 3, 6, 8]
    ]
    before, after = (
        np.square(
            jaxlm.model.hidden_states(config, each, np.array([[0, 8, 7, 10, 9]]))[0][0, 1:] - wanted
        ).mean()
        for each in (params, fitted)
    )
    assert after < 0.7 * before
    np.testing.assert_array_equal(fitted["embedding"][:8], params["embedding"][:8])
    moved = {name for name, leaf in flatten_dict(fitted, sep="/").items() if (leaf != names[name]).any()}
    assert moved == {"embedding"} | {name for name in names if name.startswith("layer_")} - frozen


@pytest.mark.slow
def test_a_fit_resumes_from_its_checkpoint_and_splits_a_batch_that_does_not_fit(
    tmp_path, monkeypatch, capsys
):
    config, params = extended()

    def fit(name):
        run = context(config, tmp_path / name, checkpoint_every=3, keep_last=9)
        return distil(run, config, params, frozenset(), PIECES, snippets(32))[0]

    whole, add = fit("whole"), Meter.add
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Meter, "add", lambda meter, step, *rest: add(meter, step, *rest) or 1 / (step - 5))
        fit("stopped")
    steps = []
    with monkeypatch.context() as patch:
        patch.setattr(Meter, "add", lambda meter, step, *rest: steps.append(step))
        jax.tree.map(np.testing.assert_array_equal, fit("stopped"), whole)
    assert steps == [4, 5, 6, 7, 8]

    monkeypatch.setattr("jaxlm.train.tuning._step_fits", lambda trainer, *_: trainer.micro_batch_size <= 2)
    np.testing.assert_allclose(fit("split")["embedding"], whole["embedding"], atol=1e-4)
    assert "2 of the batch's 4" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "size"), [(4, 4), (455, 4), (5193, 12), (150_000, 24)])
def test_a_longer_fit_takes_larger_batches_and_ends_with_the_last_snippets(count, size):
    batches = _batches(count)
    assert batches.shape == (count // size, size)
    assert batches.ravel().tolist() == list(range(count))[-batches.size :]


@pytest.mark.parametrize("cap", [None, 15.0])
def test_the_head_shares_a_first_piece_by_frequency_and_learns_what_the_states_tell(cap):
    config, params = extended(logit_soft_cap=cap)
    params["head"] = params["head"].at[1].set(0.5)  # the base expects their first piece
    states = (1 + 0.3 * np.random.default_rng(0).normal(size=(256, 8, 16))).astype(np.float32)
    labels = np.where(states[..., 0] > 0.8, 8, 9)
    first_pieces, counts = {id: PIECES[id][0] for id in PIECES}, np.bincount(labels.ravel(), minlength=11)
    head = fit_head(config, params["head"], first_pieces, states, labels[..., None], counts)
    eight = jax.nn.softmax(jaxlm.model.logits(config, {"head": head}, states)[..., 8:10])[..., 0]
    assert eight.mean() == pytest.approx((labels == 8).mean(), abs=0.06)
    assert eight[labels == 8].mean() > eight[labels == 9].mean() + 0.2
    untouched = np.array([0, 2, 3, 5, 6, 7])
    np.testing.assert_array_equal(head[untouched], params["head"][untouched])


def test_the_head_leaves_the_logits_of_text_without_new_tokens(monkeypatch):
    """A few snippets of another language, whose states vary where the corpus's hardly do."""
    config, params = extended()
    random, scales = np.random.default_rng(0), np.repeat([1, 0.1], 8)
    corpus, other = (
        1 + scales * random.normal(size=(90, 8, 16)),
        scales[::-1] * random.normal(size=(60, 8, 16)),
    )
    labels = np.concatenate([random.choice([1, 8, 9], (90, 8, 1)), random.choice(8, (10, 8, 1))])
    first_pieces, counts = {id: PIECES[id][0] for id in PIECES}, np.bincount(labels.ravel(), minlength=11)

    def movement():
        states = np.concatenate([corpus, other[:10]]).astype(np.float32)
        head = fit_head(config, params["head"], first_pieces, states, labels, counts)
        return np.std(other[10:] @ (head[1] - params["head"][1]))

    held = movement()
    monkeypatch.setattr("jaxlm.adapt.head_fit.OLD_TEXT_WEIGHT", 0.1)  # about their share of the states
    assert held < 0.5 * movement()


def test_labels_are_drawn_from_an_interpolated_n_gram_model():
    corpus, context = np.random.default_rng(0).choice([7, 8, 9], 200), [9, 7, 7]
    expected = np.zeros(10)
    for length in (1, 2, 3):
        ends = [end for end in range(length, 200) if corpus[end - length : end].tolist() == context[-length:]]
        weight = len(ends) / (len(ends) + BACK_OFF) if length > 1 else 1
        expected = (1 - weight) * expected + weight * np.bincount(corpus[ends], minlength=10) / len(ends)
    labels = continuations(corpus, np.tile([*context, 0], (1000, 1)), first_new=8, seed=0)[:, -1]
    np.testing.assert_allclose(np.bincount(labels.ravel(), minlength=10) / labels.size, expected, atol=0.01)


def test_a_label_stays_after_old_tokens_alone_and_after_a_token_that_the_corpus_lacks():
    labels = continuations(np.array([1, 2, 8, 2] * 50), np.array([[1, 1, 1, 8, 9, 3]]), first_new=8, seed=0)
    assert [set(each) for each in labels[0].tolist()] == [{1}, {1}, {8}, {2}, {3}]
