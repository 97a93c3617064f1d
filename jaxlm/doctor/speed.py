"""Training as a share of the device's arithmetic, and decoding as a share of its memory's bandwidth."""

import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.data import shift
from jaxlm.doctor.timing import median_seconds
from jaxlm.generate import generate
from jaxlm.kernels.products import full_precision
from jaxlm.model import LanguageModel, ModelConfig, flops_per_token, init_params
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.throughput import peak_bandwidth
from jaxlm.train.trainer import batch_part
from jaxlm.train.tuning import tune

GPT2 = {"positions": "learned", "norm": "layer", "mlp": "gelu_tanh", "bias": "all"}
TRAINED = {
    "cpu": ("GPT of 4 × 384", 4, {"vocab_size": 2048, "context": 256, "layers": 4, "width": 384, "heads": 6}),
    "other": (
        "GPT-2 124M",
        32,
        {"vocab_size": 50304, "context": 1024, "layers": 12, "width": 768, "heads": 12},
    ),
}
"""A name, the sequences on each device, and the model."""
LLAMA = {"context": 2048, "width": 2048, "heads": 32, "kv_heads": 8, "mlp_width": 8192}
DECODED = {
    "cpu": ("Llama of 2 × 2,048", {"vocab_size": 4096, "layers": 2}),
    "other": ("Llama 1.2B", {"vocab_size": 128256, "layers": 16}),
}
MEAN_DOCUMENT = 1000
PROMPT_TOKENS = 16
LONG_RUN = 100_000
"""Steps, so that the model is computed as a long run would compute it."""


def training_speed() -> dict[str, Any]:
    """Training speed on all devices, with documents isolated, and tuned as a run is."""
    name, rows, sizes = TRAINED[_kind()]
    devices = jax.devices()[:1] if _kind() == "cpu" else jax.devices()  # simulated ones share their cores
    model, rows = ModelConfig.parse(GPT2 | sizes), rows * len(devices)
    random = np.random.default_rng(0)
    ids = random.integers(model.vocab_dim, size=(rows, model.context + 1))
    batch = shift(ids, 1 + np.cumsum(random.random(ids.shape) < 1 / MEAN_DOCUMENT, axis=1))
    read_part = functools.partial(batch_part, batch)
    config = TrainConfig(steps=LONG_RUN, batch_size=rows, micro_batch_size="auto")
    trainer = Trainer(model, OptimizerConfig(), config, make_mesh(MeshConfig(), devices))
    trainer = tune(trainer, batch)
    state, placed = trainer.init(), trainer.place(read_part)

    def step() -> Any:
        nonlocal state
        state, metrics = trainer.step(state, placed)
        return metrics

    rate = rows * model.context / median_seconds({"step": step})["step"]
    peak = trainer.peak_flops or len(devices) * measured_flops(model.compute_dtype)
    return {
        "model": name,
        "tokens_per_second": rate,
        "mfu": rate * flops_per_token(model, model.context) / peak,
        "peak_tflops": peak / 1e12,
        "peak_is": "stated" if trainer.peak_flops else "measured",
        "computed_on": trainer.computed_on,
    }


def decoding_speed() -> dict[str, Any]:
    """The speed of `generate` at batch 1, on one device. A token reads every weight once."""
    name, sizes = DECODED[_kind()]
    config, tokens = ModelConfig.parse(LLAMA | sizes), 17 if _kind() == "cpu" else 225
    stated = peak_bandwidth(jax.devices()[0].device_kind)
    bandwidth = stated or measured_bandwidth()
    draw = jax.jit(lambda key: optax.tree.cast(init_params(config, key), config.compute_dtype))
    params = draw(jax.random.key(0))
    model = LanguageModel(config, params, load_tokenizer("bytes"))
    runs = [generate(model, [1] * PROMPT_TOKENS, max_new_tokens=tokens).tokens_per_second for _ in range(6)]
    rate = statistics.median(each or 0 for each in runs[1:])
    return {
        "model": name,
        "tokens_per_second": rate,
        "share_of_bandwidth": rate * sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / bandwidth,
        "peak_gb_per_second": bandwidth / 1e9,
        "peak_is": "stated" if stated else "measured",
    }


def measured_flops(dtype: jnp.dtype) -> float:
    size = 1536 if _kind() == "cpu" else 8192
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    square = jax.jit(lambda matrix: matrix @ matrix)
    with full_precision(dtype):
        return 2 * size**3 / median_seconds({"square": lambda: square(matrix)})["square"]


def measured_bandwidth() -> float:
    """Bytes a second, by the faster of two ways to read an array that no cache holds."""
    matrix = jnp.ones((2**17 if _kind() == "cpu" else 2**18, 1024), jnp.float32)
    total, product = jax.jit(jnp.sum), jax.jit(lambda matrix: matrix @ matrix[0])
    seconds = median_seconds({"sum": lambda: total(matrix), "product": lambda: product(matrix)})
    return matrix.nbytes / min(seconds.values())


def _kind() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "other"
