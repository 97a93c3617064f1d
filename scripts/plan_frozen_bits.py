"""XLA's memory plans on an H100 for each stage of a LoRA run at Qwen3-4B's shape, and the dry run's.

python scripts/plan_frozen_bits.py DIR [--bits 4] [--length 2048] [--layers 36] [--programs step ...]

DIR holds the CUDA plugin, as for compile_for_h100.py, and attention is plain as it is there. Nothing is run.
Figures are GB on the device. `score` and `reply` use the unquantised model, and `sample` is replay's.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
from compile_for_h100 import imagined_h100

QWEN3_4B = {"vocab_size": 151936, "width": 2560, "heads": 32, "kv_heads": 8, "head_size": 128}
QWEN3_4B |= {"mlp_width": 9728, "qk_norm": True, "tied_head": True, "context": 40960}
CARD_BYTES = 10 * 10**9


def programs(config, trainer):
    """For each program, its kind of work and a function that lowers it."""
    import jax
    import jax.numpy as jnp

    from jaxlm.data import shift
    from jaxlm.evaluate.log_probs import _hidden
    from jaxlm.generate import GenerationConfig, Sampler, decode, first_token
    from jaxlm.model import KVCache, parameter_shapes
    from jaxlm.model.cache_budget import sequences_at_once
    from jaxlm.model.sharding import sharding
    from jaxlm.run.loading import placed_on
    from jaxlm.train.freezing import quantize_frozen

    cuda = {"lowering_platforms": ("cuda",)}

    def shapes(tree, places=None):
        places = places or jax.tree.map(lambda _: sharding(trainer.mesh), tree)
        return jax.tree.map(lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), tree, places)

    def decoding(model, params, most, capacity=256):
        rows = sequences_at_once(model, capacity, most)
        sampler = Sampler.create(GenerationConfig(temperature=1), model.vocab_dim)
        logits = jnp.zeros((rows, model.vocab_dim))
        state = jax.eval_shape(
            lambda: first_token(sampler, KVCache.empty(model, rows, capacity), logits, 1)[0]
        )
        steps = functools.partial(decode, model, steps=32)
        return jax.jit(steps, donate_argnums=2).trace(params, shapes(sampler), shapes(state)).lower(**cuda)

    ids, model, bits = np.ones((1, config.row_length + 1), np.int32), trainer.model, config.adapt.frozen_bits
    batch, base = shapes(shift(ids, ids)), parameter_shapes(model)
    repeated = jax.tree.map(lambda x: x.update(shape=(config.train.batch_size, *x.shape[1:])), batch)
    offloaded = shapes(base, placed_on(trainer.mesh, base, offload=bool(bits)))
    held = jax.eval_shape(lambda tree: quantize_frozen(tree, trainer.frozen, bits), base) if bits else base
    exact = model.model_copy(update={"dtype": "float32", "remat": False})
    vars(trainer)["_schedule"] = shapes((trainer.rates, np.int32(0), np.uint32(0)))  # no array can be there
    return {
        "step": ("long", lambda: trainer.lower(repeated, platform="cuda")),
        "score": ("short", lambda: _hidden.trace(exact, offloaded, batch).lower(**cuda)),
        "sample": ("decoding", lambda: decoding(model, shapes(held), 128)),
        "reply": ("decoding", lambda: decoding(exact, offloaded, 64)),
    }


def planned_bytes(device, work, lower):
    """Through the client: JAX would drop the host's memory, which a device that is imagined does not list."""
    from jax.extend.backend import get_compile_options
    from jaxlib.xla_client import DeviceList

    from jaxlm.kernels.compiler import compiler_options

    options = get_compile_options(1, 1, env_options_overrides=compiler_options(work))
    plan = device.client.compile(
        lower().compiler_ir(), DeviceList((device,)), options
    ).get_compiled_memory_stats()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=lambda path: Path(path).resolve())
    parser.add_argument("--bits", type=int, default=4, help="0 leaves the frozen weights in bfloat16")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--micro-batches", type=int, default=1, help="of one sequence each")
    parser.add_argument("--programs", nargs="+", default=["step", "score", "sample", "reply"])
    given = parser.parse_args()
    device = imagined_h100(given.plugin)

    from jaxlm.kernels import memory

    memory.device_bytes = lambda: CARD_BYTES  # before the modules that import it by name

    from jaxlm.model.sharding import MeshConfig, imagined_mesh
    from jaxlm.run.config import RunConfig
    from jaxlm.run.memory import peak_memory, planned_trainer
    from jaxlm.train.throughput import named_device

    config = RunConfig(
        base="Qwen/Qwen3-4B",
        store="unread",
        model=QWEN3_4B | {"layers": given.layers, "dtype": "bfloat16", "kernel": "plain", "remat": True},
        adapt={"lora_rank": 16, "frozen_bits": given.bits or None},
        data={"length": given.length},
        replay={"share": 0.1},
        optimizer={"interpolation": 0.7},
        train={"batch_size": given.micro_batches, "micro_batch_size": 1},
    )
    card = named_device("H100")._replace(memory=CARD_BYTES)
    trainer = planned_trainer(config, imagined_mesh(MeshConfig()), card)
    named = programs(config, trainer)
    plans = {name: planned_bytes(device, *named[name]) for name in given.programs}
    found = {"plans": plans, "forecast": peak_memory(config, trainer, card)}
    print(
        json.dumps({key: {name: round(size / 1e9, 2) for name, size in found[key].items()} for key in found})
    )


if __name__ == "__main__":
    main()
