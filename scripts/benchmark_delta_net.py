"""One layer's forward and backward pass at 2,048 tokens: gated DeltaNet beside attention.

The sizes are Qwen3.5-0.8B's, but for the MLP, which is too small to hide a difference.
"""

import argparse
import time

import jax
import numpy as np

from jaxlm.model import ModelConfig, choose_kernel, hidden_states, init_params

LENGTH = 2048


def step_seconds(config: ModelConfig) -> float:
    """The fastest of three steps, once it is compiled."""
    config = config.model_copy(update={"kernel": choose_kernel(config, LENGTH)})
    params, tokens = init_params(config, jax.random.key(0)), np.arange(LENGTH)[None] % 256
    step = jax.jit(jax.grad(lambda params: hidden_states(config, params, tokens)[0].sum()))
    step = step.lower(params).compile()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(step(params))
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--widths", type=int, nargs="+", default=[256, 1024], help="heads grow with the width"
    )
    for width in parser.parse_args().widths:
        sizes = {"vocab_size": 256, "context": LENGTH, "layers": 1, "width": width, "mlp_width": 8}
        sizes |= {"heads": width // 128, "kv_heads": max(1, width // 512), "head_size": 256}
        sizes |= {"attention_gate": True, "qk_norm": True, "rope_share": 0.25}
        delta_net = dict.fromkeys(("key_heads", "value_heads"), width // 64)
        attention = step_seconds(ModelConfig.parse(sizes))
        delta = step_seconds(ModelConfig.parse(sizes | {"delta_net": delta_net}))
        print(f"{width} wide: DeltaNet {delta:.2f} s ÷ attention {attention:.2f} s = {delta / attention:.2f}")
