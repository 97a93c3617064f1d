"""Measures each kind of parallelism against one device, and prints JSON. It needs a process of its own."""

import json
import sys
from collections import Counter

import jax
import numpy as np
import optax

import jaxlm
from jaxlm.generate import generate
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.run.forecast import forecast
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer

MODEL = jaxlm.ModelConfig(vocab_size=64, context=16, layers=1, width=64, heads=8, kv_heads=4)
MESHES = {
    "data": (MeshConfig(), None),
    "fsdp": (MeshConfig(fsdp=8), None),
    "tensor": (MeshConfig(tensor=8), None),
    "mixed": (MeshConfig(fsdp=2, tensor=2), 12),
}


def remember_gradient(config, schedule):
    """An optimiser whose state is the last gradient."""
    return optax.trace(decay=0)


def one_step(mesh, micro_batch_size, **adapt):
    config = TrainConfig(batch_size=24, micro_batch_size=micro_batch_size)
    optimizer = OptimizerConfig(name="__main__:remember_gradient", clip=0)
    trainer = Trainer(MODEL, optimizer, config, mesh, AdaptConfig(**adapt))
    random = np.random.default_rng(0)
    documents = np.sort(random.integers(0, 4, (24, 17)))[:, ::-1]  # rows hold unequal counts of targets
    whole = jaxlm.shift(random.integers(0, 64, (24, 17)), documents)
    batch = trainer.place(lambda part, parts: jax.tree.map(lambda rows: np.split(rows, parts)[part], whole))
    step = trainer.lower(batch).compile()
    state, metrics = trainer.step(trainer.init(), batch)
    return float(metrics.loss_sum / metrics.targets), state, step


def bytes_by_device(tree):
    held = Counter()
    for leaf in jax.tree.leaves(tree):
        held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
    return held


def largest_share(tree):
    return max(bytes_by_device(tree).values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def training():
    one_loss, one_state, one_device = one_step(make_mesh(MeshConfig(), jax.devices()[:1]), None)
    for name, (mesh, micro_batch_size) in MESHES.items():
        loss, state, step = one_step(make_mesh(mesh), micro_batch_size)
        pairs = zip(*jax.device_get([jax.tree.leaves(s.optimizer) for s in (state, one_state)]), strict=True)
        yield (
            name,
            {
                "loss_error": abs(loss - one_loss),
                "gradient_error": max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs),
                "state_share": largest_share(state),
                "work_share": step.cost_analysis()["flops"] / one_device.cost_analysis()["flops"],
            },
        )


def using(run):
    models = [jaxlm.load(run, mesh=mesh) for mesh in (None, MeshConfig(fsdp=2, tensor=2))]
    generations = [
        generate(m, ["The", "The dog", "A", "貓"], max_new_tokens=8, temperature=0) for m in models
    ]
    return {
        "weight_share": largest_share(models[1].params),
        "cache_share": largest_share(generations[1].prefix.cache.layers),
        "ids": [[list(each.ids) for each in generation.completions] for generation in generations],
        "bits": [
            jaxlm.bits_per_byte(model, {"text": ["The cat naps."]})[0].bits_per_byte for model in models
        ],
    }


def quantised(run):
    mesh, qlora = MeshConfig(fsdp=2, tensor=2), {"lora_rank": 2, "frozen_bits": 4}
    _, one, _ = one_step(make_mesh(MeshConfig(), jax.devices()[:1]), None, **qlora)
    _, many, _ = one_step(make_mesh(mesh), 12, **qlora)
    pairs = zip(*jax.device_get([jax.tree.leaves(each.optimizer) for each in (one, many)]), strict=True)
    offloaded = jaxlm.load(run, mesh=mesh, offload=True)
    return {
        "gradient_error": max(float(np.abs(a - b).max() / (np.abs(a).max() or 1)) for a, b in pairs),
        "codes_share": largest_share(many.params["layer_0"]["mlp"]["up"]["kernel"].codes),
        "offloaded_bits": jaxlm.bits_per_byte(offloaded, {"text": ["The cat naps."]})[0].bits_per_byte,
    }


def planning(run):
    config = jaxlm.read_config(f"{run}/config.toml", ["mesh.fsdp=8", "train.batch_size=8", "model.width=64"])
    state = Trainer(config.model, config.optimizer, config.train, make_mesh(config.mesh)).init()
    held = {"weights": state.params, "optimizer": state.optimizer}
    return {
        "forecast": forecast(config)["bytes_per_device"],
        "held": {name: max(bytes_by_device(tree).values()) for name, tree in held.items()},
        "share": largest_share(state),
    }


if __name__ == "__main__":
    of_the_run = {each.__name__: each(sys.argv[1]) for each in (using, quantised, planning)}
    print(json.dumps(dict(training()) | of_the_run))
