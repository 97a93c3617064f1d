"""A LoRA step's time and memory over a full step's, at the shape of SmolLM2-135M.

python scripts/benchmark_lora.py [--rows 1] [--length 512] [--rank 16] [--dtype auto] [--memory-only]

Memory is XLA's plan for the whole step: weights, optimiser state, gradients and activations.
Times are medians of rounds in which the two steps take turns.
"""

import argparse
import json

import jax
import numpy as np

from jaxlm.data import shift
from jaxlm.doctor.timing import median_seconds
from jaxlm.kernels.memory import planned_bytes
from jaxlm.model import ModelConfig
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.allocator import reuse_step_memory

SMOLLM2_135M = {"vocab_size": 49152, "width": 576, "heads": 9, "kv_heads": 3, "mlp_width": 1536}


def stepping(trainer, batch):
    """A call that takes one more step."""
    random = np.random.default_rng(0)

    def fill(leaf, scale):
        values = scale * random.standard_normal(leaf.shape, np.float32) if scale else np.zeros(leaf.shape)
        return jax.device_put(values.astype(leaf.dtype), leaf.sharding)

    shapes = trainer.abstract_state
    state = jax.tree.map(lambda leaf: fill(leaf, 0), shapes._replace(params={}))
    state = state._replace(params=jax.tree.map(lambda leaf: fill(leaf, 0.02), shapes.params))

    def step():
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return metrics

    return step


def with_ratio(figures):
    return figures | {"ratio": figures["lora"] / figures["full"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"rows": 1, "length": 512, "rank": 16, "layers": 30, "dtype": "auto"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--remat", action="store_true", help="in both steps")
    parser.add_argument("--memory-only", action="store_true", help="compile the steps, and run neither")
    given = parser.parse_args()
    reuse_step_memory()

    model = ModelConfig(
        **SMOLLM2_135M, layers=given.layers, context=given.length, dtype=given.dtype, remat=given.remat
    )
    mesh, config = make_mesh(MeshConfig(), jax.devices()[:1]), TrainConfig(batch_size=given.rows)
    ids = np.random.default_rng(0).integers(0, model.vocab_dim, (given.rows, given.length + 1), np.int32)
    batch = shift(ids, np.ones_like(ids))
    trainers = {
        name: Trainer(model, OptimizerConfig(), config, mesh, AdaptConfig(lora_rank=rank))
        for name, rank in {"full": None, "lora": given.rank}.items()
    }
    steps = {name: each.lower(batch).compile() for name, each in trainers.items()}
    found = {"bytes": with_ratio({name: planned_bytes(step) for name, step in steps.items()})}
    if not given.memory_only:
        calls = {name: stepping(trainer, batch) for name, trainer in trainers.items()}
        found["seconds"] = with_ratio(median_seconds(calls))
    print(json.dumps(vars(given) | {"device": jax.devices()[0].device_kind} | found))


if __name__ == "__main__":
    main()
