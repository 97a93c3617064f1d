from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.hub.tensors import abstract_params
from jaxlm.model import LanguageModel, ModelConfig, forward
from jaxlm.tokenizers import load_tokenizer


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.evaluate.journal.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="session")
def make_model():
    def make(context=256, seed=0, **settings):
        config = ModelConfig(vocab_size=264, context=context, layers=1, width=16, dtype="float32", **settings)
        random = np.random.default_rng(seed)
        params = jax.tree.map(
            lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f"), abstract_params(config)
        )
        return LanguageModel(config, jax.device_put(params), load_tokenizer("bytes"))

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture(scope="session")
def uniform(model):
    return replace(model, params=jax.tree.map(np.zeros_like, model.params))


@pytest.fixture(scope="session")
def plain_log_prob():
    """The reference: one forward pass for one text, with no cache and no packing."""

    def log_prob(model, context, text):
        ids = model.encode_prompt(context + text)
        padded = np.array([ids[:-1] + [0] * (model.config.context + 1 - len(ids))])
        logits = jax.jit(forward, static_argnums=0)(model.config, model.params, padded)[0]
        log_probs = np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(len(ids) - 1), ids[1:]]
        return float(log_probs[len(context.encode()) :].sum())

    return log_prob


@pytest.fixture
def with_template(tmp_path):
    def give(model, template):
        model.tokenizer.to_hugging_face().save(tmp_path)
        (tmp_path / "chat_template.jinja").write_text(template)
        return replace(model, tokenizer=load_tokenizer(tmp_path))

    return give
