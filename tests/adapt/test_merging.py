import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.adapt.merging import add_difference, average_models
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig
from jaxlm.model.shapes import parameter_shapes
from jaxlm.tokenizers import load_tokenizer
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.chat_template import PLAIN_TEMPLATE
from jaxlm.tokenizers.extend import extend_tokenizer


def model(seed, tokenizer=None, **fields):
    sizes = {"vocab_size": 264, "context": 32, "layers": 2, "width": 16, "heads": 2}
    config, random = ModelConfig(**sizes | fields), np.random.default_rng(seed)
    params = jax.tree.map(
        lambda leaf: random.standard_normal(leaf.shape, np.float32), parameter_shapes(config)
    )
    return LanguageModel(config, params, tokenizer or load_tokenizer("bytes"), (257,))


def flat(model):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model.params)]).astype(np.float64)


def extended(text):
    return extend_tokenizer(load_tokenizer("bytes"), [text].copy, 260)


@pytest.mark.parametrize("weights", [None, [3, 1, 0]])
def test_an_average_is_numpys(weights):
    models = [model(0), model(1, kv_heads=2, dropout=0.1), model(2)]
    expected = np.average([flat(each) for each in models], axis=0, weights=weights)
    np.testing.assert_allclose(flat(average_models(models, weights)), expected, atol=1e-6)


def test_a_difference_brings_its_chat_template_and_end_tokens():
    adapted, base = model(0), model(1)
    chat = replace(model(2, with_template(base.tokenizer, PLAIN_TEMPLATE)), end_ids=(10, 257))
    merged = add_difference(adapted, chat, base, scale=0.5)
    np.testing.assert_allclose(flat(merged), flat(adapted) + 0.5 * (flat(chat) - flat(base)), atol=1e-6)
    assert (merged.tokenizer.chat_template, merged.end_ids) == (PLAIN_TEMPLATE, (10, 257))
    assert add_difference(adapted, base, chat).tokenizer.chat_template is None
    assert average_models([adapted, chat]).end_ids == (10, 257)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: model(1), "tokenizers have 260 and 258 entries"),
        (lambda: model(1, extended("xy xy")), "id 258 is 'ab' and 'xy'"),
        (
            lambda: model(1, extended("ab ab"), mlp_width=8),
            r"layer_0/mlp/\w+/kernel is \(.*8.*\) in the other",
        ),
        (lambda: model(1, extended("ab ab"), tied_head=False), "model.tied_head is True in one"),
        (lambda: model(1, extended("ab ab"), heads=4), "model.heads is 2 in one and 4"),
        (lambda: model(1, extended("ab ab"), window=4, window_layers=[1]), r"model.window .* \[None, 4\]"),
    ],
)
def test_models_that_do_not_match_are_refused_by_name(other, words):
    with pytest.raises(UserError, match=f"Cannot merge mine with theirs: .*{words}"):
        average_models([model(0, extended("ab ab")), other()], names=["mine", "theirs"])


def test_the_command_writes_a_model_that_loads_and_claims_no_scores(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {name: model(seed) for seed, name in enumerate("abc")}
    for name, each in models.items():
        jaxlm.export(each, name)
    a, b, c = map(flat, models.values())
    assert (
        json.loads(cli("merge", "a", "b", "--weights", "3,1", "--out", "mean", "--json")[1])["folder"]
        == "mean"
    )
    np.testing.assert_allclose(flat(jaxlm.load("mean")), (3 * a + b) / 4, atol=1e-6)
    assert "no scores yet" in cli("merge", "a", "--plus", "b", "--minus", "c", "--out", "sum")[1]
    np.testing.assert_allclose(flat(jaxlm.load("sum")), a + b - c, atol=1e-6)
    for arguments, words in {
        "a": "two or more",
        "a b --weights 1": "2 models and 1 weights",
        "a b --weights 1,-1": "not negative",
        "a b --weights 1,nan": "finite",
        "a b --weights 1;1": "not a list of numbers",
        "a --plus b": "both --plus and --minus",
        "a b --scale 2": "both --plus and --minus",
    }.items():
        assert words in cli("merge", *arguments.split(), "--out", "new")[0]
    assert "already exists" in cli("merge", "a", "b", "--out", "c")[0]
    assert not (tmp_path / "new").exists()
