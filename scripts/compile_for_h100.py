"""Compile jaxlm's programs for an H100 on a machine that has no GPU, and describe what XLA made of them.

pip install --no-deps --target DIR jax-cuda13-plugin==V jax-cuda13-pjrt==V nvidia-cuda-nvcc nvidia-nvvm
python scripts/compile_for_h100.py DIR init|train|decode [--layers 16] [--rows 1] [--scan] [--text FILE]

V is jax's version. The model is a Llama of width 2,048. Nothing is run or autotuned, and cuDNN's attention
cannot be compiled this way, so attention is plain.
"""

import argparse
import functools
import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

H100 = """gpu_device_info { threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535 memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 } }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 19 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
LLAMA = {"vocab_size": 49152, "context": 1024, "width": 2048, "heads": 32, "kv_heads": 8, "dtype": "bfloat16"}


def imagined_h100(plugin):
    """Call this before anything imports JAX. It makes jaxlm take the forms that it would on a GPU."""
    sys.path.insert(0, str(plugin))
    toolkit = plugin / "nvidia/cu13"
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "CUDA_ROOT": str(toolkit)}
    os.environ["PATH"] = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"JAX_ENABLE_COMPILATION_CACHE": "0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}

    import jax
    from jax.experimental import topologies

    from jaxlm.kernels import memory

    jax.default_backend = lambda: "gpu"
    memory.device_bytes = lambda: 60 * 2**30
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]


def program(work, layers, rows, scan, default_options):
    """A function under `jit`, and the shapes of its arguments."""
    import jax
    import jax.numpy as jnp

    from jaxlm.data import shift
    from jaxlm.generate import GenerationConfig, Sampler, decode, first_token
    from jaxlm.kernels.compiler import compiler_options
    from jaxlm.model import KVCache, ModelConfig, cross_entropy, init_params, parameter_shapes
    from jaxlm.model.layout import lay_out
    from jaxlm.train import OptimizerConfig, init_state, make_optimizer, train_step

    config = ModelConfig(**LLAMA, layers=layers, kernel="plain", layer_loop="scan" if scan else "unrolled")
    if work == "init":
        return jax.jit(lambda seed: init_params(config, jax.random.key(seed))), (np.int32(0),)
    params = parameter_shapes(config)
    if work == "train":
        optimizer, ones = make_optimizer(OptimizerConfig(), 100), np.ones((rows, 129), np.int32)
        step = functools.partial(train_step, functools.partial(cross_entropy, config), optimizer)
        state = jax.eval_shape(functools.partial(init_state, optimizer=optimizer), params)
        options = None if default_options else compiler_options("short" if scan else "long")
        return jax.jit(step, donate_argnums=0, compiler_options=options), (state, shift(ones, ones))

    def start(params):
        cache, logits = KVCache.empty(config, rows, 512), jnp.zeros((rows, config.vocab_dim))
        narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
        return lay_out(config, narrow), sampler, first_token(sampler, cache, logits, 1)[0]

    sampler = Sampler.create(GenerationConfig(temperature=0), config.vocab_dim)
    steps = functools.partial(decode, config, steps=32)
    options = None if default_options else compiler_options("decoding")
    return jax.jit(steps, donate_argnums=2, compiler_options=options), jax.eval_shape(start, params)


def describe(text):
    """Counts from the compiled HLO. A step is the computation that launches the most kernels."""
    computations = re.findall(r"^(?:ENTRY )?%\S+ .*?^}", text, re.DOTALL | re.MULTILINE)
    launch = re.compile(r"%([a-z_-]+)[.\d]* = .* (?:fusion|custom-call|copy)\(")
    kernels = max((launch.findall(each) for each in computations), key=len)
    writes = [
        each for each in computations if re.search(r"512,64\]\S* (scatter|dynamic-update-slice)\(", each)
    ]
    joins = re.findall(r"\[([\d,]+)\]\S* concatenate\(", text)
    return {
        "kernels_a_step": len(kernels),
        "commonest": dict(Counter(kernels).most_common(8)),
        "slices": sum("slice" in name for name in kernels),
        "exponentials_of_logits": sum(
            bool(re.search(r"(49152|128,384)\]\S* exponential\(", each)) for each in computations
        ),
        "conditionals": text.count(" conditional("),
        # Q, K and V side by side are 3,072 wide, and gate and up 11,008.
        "joined_kernels": sum(bool({"2560", "3072", "11008"} & set(shape.split(","))) for shape in joins),
        "cache_writes": len(writes),
        "products_in_cache_writes": sum(bool(re.search(r" (dot|reduce)\(", each)) for each in writes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=lambda path: Path(path).resolve())
    parser.add_argument("work", choices=["init", "train", "decode"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rows", type=int, default=1, help="sequences in the batch")
    parser.add_argument("--scan", action="store_true")
    parser.add_argument("--default-options", action="store_true", help="XLA's own, as in a plain jit")
    parser.add_argument("--text", type=Path, help="where to write the compiled HLO")
    given = parser.parse_args()
    device = imagined_h100(given.plugin)

    import jax

    function, arguments = program(given.work, given.layers, given.rows, given.scan, given.default_options)
    place = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), arguments
    )
    started, cpu_started = time.perf_counter(), time.process_time()
    compiled = function.lower(*arguments).compile()
    found = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    found["scratch_bytes"] = compiled.memory_analysis().temp_size_in_bytes
    if given.text:
        given.text.write_text(compiled.as_text())
    print(json.dumps(found | describe(compiled.as_text())))


if __name__ == "__main__":
    main()
