"""One layer's forward and backward pass at 2,048 tokens: gated DeltaNet beside attention."""

import time

import jax
import numpy as np

from jaxlm.model import ModelConfig, choose_kernel, hidden_states, init_params

LENGTH = 2048
# A quarter of Qwen3.5-0.8B's width, with its head sizes.
SIZES = {"vocab_size": 256, "context": LENGTH, "layers": 1, "width": 256, "mlp_width": 896}
SIZES |= {"heads": 2, "kv_heads": 1, "head_size": 256, "attention_gate": True, "qk_norm": True}


def step_seconds(config: ModelConfig) -> tuple[float, float]:
    """The least wall-clock time and CPU time of three steps."""
    config = config.model_copy(update={"kernel": choose_kernel(config, LENGTH)})
    params, tokens = init_params(config, jax.random.key(0)), np.arange(LENGTH)[None] % 256
    step = jax.jit(jax.grad(lambda params: hidden_states(config, params, tokens)[0].sum()))
    times = []
    for _ in range(4):
        start = time.perf_counter(), time.process_time()
        jax.block_until_ready(step(params))
        times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    return tuple(np.min(times[1:], axis=0))


if __name__ == "__main__":
    attention = step_seconds(ModelConfig.parse(SIZES))
    delta = step_seconds(ModelConfig.parse(SIZES | {"delta_net": {"key_heads": 4, "value_heads": 4}}))
    for clock, ours, theirs in zip(("wall-clock", "CPU"), delta, attention, strict=True):
        print(f"{clock}: DeltaNet {ours:.3f} s, attention {theirs:.3f} s, ratio {ours / theirs:.2f}")
