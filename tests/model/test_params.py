import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.model.params import weights_fingerprint


def test_a_rounded_fingerprint_is_that_of_the_bfloat16_weights():
    ties = 1 + np.arange(64) / 256
    weights = np.concatenate([np.random.default_rng(0).normal(size=999), ties, -ties]).astype(np.float32)
    rounded = weights_fingerprint({"w": weights.astype(jnp.bfloat16)})
    assert (
        weights_fingerprint({"w": weights}, mantissa_bits=7) == rounded != weights_fingerprint({"w": weights})
    )


def test_new_weights_must_have_the_models_shapes():
    config = jaxlm.ModelConfig(vocab_size=258, layers=1, width=8, heads=1)
    model = jaxlm.LanguageModel(config, {"embedding": np.zeros((258, 8))}, jaxlm.load_tokenizer("bytes"))
    assert model.with_params({"embedding": np.ones((258, 8))}).params["embedding"].all()
    with pytest.raises(jaxlm.UserError, match=r"embedding has the shape \(258, 8\)"):
        model.with_params({"embedding": np.ones((8, 258))})
