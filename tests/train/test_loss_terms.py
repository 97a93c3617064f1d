"""What a part adds to the training loss counts under every objective."""

import jax
import numpy as np
import pytest
from flax import linen as nn

from jaxlm.data import shift
from jaxlm.model import MLP, ModelConfig, heads, parameter_shapes
from jaxlm.objectives.dpo import Dpo


class Taxed(MLP):
    """Each token pays its place in the row."""

    @nn.compact
    def __call__(self, x, real=None):
        self.add_loss("tax", np.broadcast_to(np.arange(x.shape[1]), x.shape[:2]))
        return x


CONFIG = ModelConfig(vocab_size=8, layers=1, width=4, heads=1, parts={"mlp": {"code": f"{__name__}:Taxed"}})


def added_in_training(loss):
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), parameter_shapes(CONFIG))
    return jax.jit(lambda params: loss(params, jax.random.key(0))[0] - loss(params, None)[0])(params)


def test_a_pair_pays_the_mean_over_its_replies():
    documents = np.array([[1, 1, 1, 2, 2, 3, 3, 4, 4, 0, 0, 0]])
    pairs = shift(documents, documents), np.zeros((1, 3, 2), np.float32)
    added = added_in_training(lambda params, key: Dpo().loss(CONFIG, params, None, pairs, key))
    assert added == pytest.approx(np.mean([0, 1, 3]) + np.mean([5, 7]), rel=1e-5)


def test_a_labelled_text_pays_the_mean_over_its_tokens():
    real = np.arange(4) < np.array([[4], [2], [0]])
    batch = heads.LabelledBatch(real.astype(np.int32), real, np.zeros(3, np.int32))

    def loss(params, key):
        return heads.classification_loss(CONFIG, heads.add_classifier(CONFIG, params, 2), batch, key)

    assert added_in_training(loss) == pytest.approx(1.5 + 0.5, rel=1e-5)
