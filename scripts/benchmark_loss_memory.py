"""Temporary memory of the loss and its gradient, chunked and plain, by XLA's own analysis. Nothing is run.

python scripts/benchmark_loss_memory.py [--rows 8] [--length 1024] [--vocab-size 200000]
"""

import argparse
import functools
import json

import jax
import numpy as np
import optax

from jaxlm.data import shift
from jaxlm.model import ModelConfig, cross_entropy, forward, parameter_shapes


def plain_cross_entropy(config, params, batch):
    logits, _ = forward(config, params, batch.inputs, batch.positions, batch.segment_ids)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return (batch.weights * losses).sum(), batch.weights.sum()


def temporary_bytes(loss, config, rows):
    ones = np.ones((rows, config.context + 1), np.int32)
    params = parameter_shapes(config)
    gradient = jax.jit(jax.value_and_grad(functools.partial(loss, config), has_aux=True))
    return gradient.lower(params, shift(ones, ones)).compile().memory_analysis().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {
        "rows": 8,
        "length": 1024,
        "vocab-size": 200_000,
        "width": 256,
        "layers": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    config = ModelConfig(
        vocab_size=given.vocab_size, context=given.length, width=given.width, layers=given.layers
    )
    plain, chunked = (
        temporary_bytes(loss, config, given.rows) for loss in (plain_cross_entropy, cross_entropy)
    )
    print(
        json.dumps({**vars(given), "plain_bytes": plain, "chunked_bytes": chunked, "ratio": chunked / plain})
    )


if __name__ == "__main__":
    main()
