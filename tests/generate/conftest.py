"""Two tiny models whose compiled shapes all these tests share."""

import functools

import jax
import numpy as np
import pytest

from jaxlm.generate import compiled
from jaxlm.kernels import decoding
from jaxlm.model import LanguageModel, ModelConfig, forward, init_params
from jaxlm.tokenizers import load_tokenizer

CONFIG = ModelConfig(vocab_size=272, context=256, layers=3, width=32, heads=4, kv_heads=2, tied_head=False)
SCRIPTED = ModelConfig(
    vocab_size=272, context=64, layers=1, width=64, heads=1, positions="learned", tied_head=False
)

_compiled_for_accelerators = functools.cache(compiled._compile)


def filled(config, make):
    shapes = jax.eval_shape(lambda: init_params(config, jax.random.key(0)))
    return jax.tree.map(lambda leaf: make(leaf.shape).astype(np.float32), shapes)


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def model(tokenizer):
    """Large random weights, so that every earlier token matters. It has more ids than its tokenizer."""
    random = np.random.default_rng(0)
    params = filled(CONFIG, lambda shape: random.normal(len(shape) == 1, 0.3, shape))
    return LanguageModel(CONFIG, jax.device_put(params), tokenizer)


@pytest.fixture(scope="session")
def recomputed(model):
    """`recomputed(prompt, ids)` is the log-probabilities before each id, from one pass with no cache."""
    run = jax.jit(lambda tokens: jax.nn.log_softmax(forward(CONFIG, model.params, tokens)[0][0]))

    def log_probs(prompt, ids):
        text = [*prompt, *ids[:-1]]
        padded = np.pad(text, (0, CONFIG.context - len(text)))
        return np.asarray(run(padded[None]))[len(prompt) - 1 : len(text)]

    return log_probs


@pytest.fixture(scope="session")
def scripted(tokenizer):
    """`scripted(ids, after=n)` says those ids after any n tokens; elsewhere its logits are flat."""

    def make(ids, after=1):
        params = filled(SCRIPTED, np.zeros)
        params["final_norm"]["scale"] += 1
        params["position_embedding"] += np.eye(64, dtype=np.float32)
        params["head"][list(ids), after - 1 + np.arange(len(ids))] = 1
        return LanguageModel(SCRIPTED, jax.device_put(params), tokenizer, (tokenizer.eos_id,))

    return make


@pytest.fixture(params=["cpu", "accelerator"])
def forms(request, monkeypatch):
    """The accelerators' forms of decoding run on a CPU too."""
    if request.param == "accelerator":
        monkeypatch.setattr(decoding, "CPU", decoding.ACCELERATOR._replace(prefill_chunks=(64,)))
        monkeypatch.setattr(compiled, "_compiled", _compiled_for_accelerators)
    return request.param
