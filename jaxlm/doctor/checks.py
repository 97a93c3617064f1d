"""Each fast form beside a plain float32 one, on small random inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.data import Batch, shift
from jaxlm.generate import Drafter, GenerationConfig, Sampler, generate
from jaxlm.generate.sampling import probabilities
from jaxlm.kernels import attention, check, experts, loss, pointwise, products, rules
from jaxlm.kernels.check import AttentionShape, difference, tolerance
from jaxlm.kernels.masks import Mask
from jaxlm.model import LanguageModel, ModelConfig, Params, choose_kernel, forward, parameter_shapes
from jaxlm.model.sharding import MeshConfig, make_mesh, parameter_shardings
from jaxlm.tokenizers import load_tokenizer
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.trainer import batch_part

MODEL = ModelConfig(vocab_size=272, context=128, layers=2, width=256, heads=4, kv_heads=2, init_std=0.05)
EXACT = MODEL.model_copy(update={"dtype": "float32", "kernel": "plain", "products": "separate"})
FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
RATE = 1024.0
"""So large that a step loses no digit of the gradient to the weights' rounding."""


@dataclass(frozen=True)
class Comparison:
    name: str
    error: Callable[[], float]
    tolerance: float
    optional: bool = False
    """Whether it may refuse to run, as a kernel for other hardware does."""


def comparisons() -> list[Comparison]:
    """All checks, in this device's compute dtype unless a name says otherwise."""
    dtype, devices, partial = MODEL.compute_dtype, jax.device_count(), functools.partial
    usual, exact = tolerance(dtype), tolerance(FLOAT32)
    backend = jax.default_backend()
    # The TPU's kernel can be interpreted anywhere.
    kernels = [*rules.ON_BACK_END.get(backend, ["splash"]), *filter(None, [rules.FOR_CACHE.get(backend)])]
    kernels += ["cudnn_causal"] if "cudnn" in kernels else []
    meshes = {"one device": MeshConfig()}
    if devices > 1:
        tensor = 2 if devices % 2 == 0 else 1
        fsdp = devices // tensor // (2 if devices % 8 == 0 else 1)
        meshes = {"data": MeshConfig(), "fsdp and tensor": MeshConfig(fsdp=fsdp, tensor=tensor)}
    return [
        Comparison("float32 products", products_error, 1e-5),
        Comparison("attention: plain", plain_attention_error, exact),
        *(Comparison(f"attention: {name}", partial(kernel_error, name), usual, True) for name in kernels),
        *(Comparison(f"loss: {d.name}", partial(loss_error, d), tolerance(d)) for d in (FLOAT32, BFLOAT16)),
        Comparison("experts", experts_error, usual),
        Comparison("layer norm and gelu", pointwise_error, exact),
        # Through a whole model, rounding adds up.
        *(
            Comparison(f"sharded step: {name}", partial(step_error, m), 3 * usual)
            for name, m in meshes.items()
        ),
        Comparison("scan over layers", partial(step_error, MeshConfig(), "scan"), 3 * usual),
        Comparison("sampling", sampling_error, exact),
        Comparison("cached decoding", partial(decoding_error, None), usual),
        Comparison("speculative decoding", partial(decoding_error, 3), usual),
    ]


def products_error() -> float:
    """Float32 products against float64. TF32 would be off by about 1e-3."""
    x, kernel = _normal(64, 256), _normal(256, 256)

    @jax.jit
    def multiply(x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
        with products.full_precision(FLOAT32):
            return [products.project(x[:rows], kernel) for rows in (1, 8, 64)]

    return difference(multiply(x, kernel), [x[:rows].astype(float) @ kernel for rows in (1, 8, 64)])


def plain_attention_error() -> float:
    """The reference of all other kernels, against NumPy, a query at a time."""
    documents, window = np.repeat([1, 2, 3], [1, 30, 9]), 12
    queries, (keys, values) = _normal(1, 4, 40, 16), _normal(2, 1, 2, 40, 16)
    expected = np.zeros(queries.shape)
    for head, time in np.ndindex(4, 40):
        read = [key for key in range(time + 1) if documents[key] == documents[time] and time - key < window]
        weights = np.exp(keys[0, head // 2, read] @ queries[0, head, time] / 4)
        expected[0, head, time] = weights / weights.sum() @ values[0, head // 2, read]
    with products.full_precision(FLOAT32):
        attend = jax.jit(lambda *arguments: attention.plain_attention(*arguments))
        return difference(
            attend(queries, keys, values, Mask(jnp.array([documents]), window=window)), expected
        )


def kernel_error(name: str) -> float:
    dtype = MODEL.compute_dtype
    shapes, length = [AttentionShape(4, 2, 64, dtype, window=70)], 200
    if jax.default_backend() != "cpu":
        shapes, length = [AttentionShape(12, 12, 64, dtype), AttentionShape(8, 2, 128, dtype, 300)], 1000
    return float(np.max([check.kernel_error(name, shape, length) for shape in shapes]))


def loss_error(dtype: jnp.dtype) -> float:
    """The loss in uneven chunks, and its gradients."""
    head, hidden = _normal(1000, 64) / 4, jnp.asarray(_normal(2, 50, 64), dtype)
    labels, weights = np.random.default_rng(0).integers(1000, size=(2, 50)), np.abs(_normal(2, 50))

    def chunked(head: jax.Array, hidden: jax.Array) -> jax.Array:
        return loss.summed_loss(40_000, None, head, hidden, labels, weights)

    def plain(head: jax.Array, hidden: jax.Array) -> jax.Array:
        logits = jnp.einsum("btd,vd->btv", hidden, head, precision="highest")
        return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, labels)).sum()

    found = jax.jit(jax.value_and_grad(chunked, (0, 1)))(head, hidden)
    return difference(found, jax.jit(jax.value_and_grad(plain, (0, 1)))(head, hidden.astype(FLOAT32)))


def experts_error() -> float:
    """Tokens routed to their experts against every expert on every token, with the gradients."""
    chosen = np.argsort(_normal(2, 50, 4))[..., :2]
    dtype, weights = MODEL.compute_dtype, np.abs(_normal(2, 50, 2))
    x, matrices = jnp.asarray(_normal(2, 50, 64), dtype), jnp.asarray(_normal(3, 4, 64, 64) / 8, dtype)

    def mix(form: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda x, weights, matrices: form(jax.nn.silu, x, chosen, weights, *matrices)

    found = _with_gradients(mix(experts.routed_experts), x, weights, matrices)
    exact = x.astype(FLOAT32), weights, matrices.astype(FLOAT32)
    return difference(found, _with_gradients(mix(experts.plain_experts), *exact))


def pointwise_error() -> float:
    """The hand-written JVPs against autodiff."""
    x = 3 * _normal(50, 64)
    found = _with_gradients(lambda x: pointwise.gelu(pointwise.standardise(x, 1e-5)), x)
    expected = _with_gradients(lambda x: pointwise.plain_gelu(pointwise.plain_standardise(x, 1e-5)), x)
    return difference(found, expected)


def step_error(mesh: MeshConfig, layer_loop: str = "unrolled") -> float:
    """A real step, with the kernel that a run would take and two micro-batches.

    Its optimiser subtracts the gradient, so that the new weights show it.
    """
    rows = 2 * jax.device_count()
    config = TrainConfig(steps=1, batch_size=rows, micro_batch_size=rows // 2)
    model = MODEL.model_copy(update={"kernel": choose_kernel(MODEL, MODEL.context), "layer_loop": layer_loop})
    optimizer = OptimizerConfig(name=f"{__name__}:subtract_gradient", clip=0, warmup_steps=0)
    trainer = Trainer(model, optimizer, config, make_mesh(mesh))
    params, batch = _params(), _batch(rows)
    placed = trainer.place(functools.partial(batch_part, batch))
    state, metrics = jax.device_get(trainer.step(trainer.init(params), placed))
    found = (
        metrics.loss_sum / metrics.targets,
        jax.tree.map(lambda old, new: (old - new) / RATE, params, state.params),
    )
    return difference(found, _plain_gradient(params, batch))


def subtract_gradient(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.scale(-RATE)


def sampling_error() -> float:
    """Top-k and then top-p, against a sort."""
    scores, settings = 3 * _normal(4, 5000), GenerationConfig(temperature=1, top_k=200, top_p=0.9)
    expected = np.zeros(scores.shape)
    for kept, row in zip(expected, scores.astype(float), strict=True):
        top = np.argsort(-row)[: settings.top_k]
        nucleus = top[: np.searchsorted(np.cumsum(np.exp(row[top]) / np.exp(row[top]).sum()), 0.9) + 1]
        kept[nucleus] = np.exp(row[nucleus]) / np.exp(row[nucleus]).sum()
    found = jax.jit(lambda *arguments: probabilities(*arguments))(Sampler.create(settings, 5000), scores)
    return difference(found, expected)


def decoding_error(drafts: int | None) -> float:
    """Each greedy token's log-probability against the best one of a pass with no cache.

    Drafts come from the model's own first layer, so that some stand and some fall.
    """
    params = _params()
    tensor = make_mesh(MeshConfig(tensor=2 if jax.device_count() % 2 == 0 else 1))
    # Plain decoding is split over the devices. Drafted decoding stays on one, where fused kernels serve it.
    split = drafts is None and tensor.size > 1
    placed = jax.device_put(params, parameter_shardings(tensor, params) if split else None)
    model = LanguageModel(MODEL, placed, load_tokenizer("bytes"))
    small = LanguageModel(MODEL.model_copy(update={"layers": 1}), placed, model.tokenizer)
    prompts = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (3, 29)]
    drafter = None if drafts is None else Drafter(small, drafts)
    replies = generate(model, prompts, max_new_tokens=24, drafter=drafter).completions

    texts = [[*prompt, *reply.ids] for prompt, reply in zip(prompts, replies, strict=True)]
    tokens = jnp.array([np.pad(text, (0, 64 - len(text))) for text in texts])
    table = np.asarray(jax.jit(lambda p: jax.nn.log_softmax(forward(EXACT, p, tokens)[0]))(params))
    found, expected = [], []
    for prompt, reply, rows in zip(prompts, replies, table, strict=True):
        rows = rows[len(prompt) - 1 :][: len(reply.ids), : model.tokenizer.vocab_size]
        found += [np.array(reply.log_probs)] * 2
        expected += [rows[np.arange(len(rows)), reply.ids], rows.max(axis=1)]
    return difference(found, expected)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(function: Callable[..., jax.Array], *inputs: Any) -> list[jax.Array]:
    with products.full_precision(inputs[0].dtype):
        output, pullback = jax.vjp(function, *inputs)
        return [output, *pullback(jnp.asarray(_normal(*output.shape)[::-1], output.dtype))]


@jax.jit
def _plain_gradient(params: Params, batch: Batch) -> Any:
    def mean_loss(params: Params) -> jax.Array:
        inputs, positions, segment_ids = map(jnp.asarray, (batch.inputs, batch.positions, batch.segment_ids))
        logits, _ = forward(EXACT, params, inputs, positions, segment_ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return (batch.weights * losses).sum() / batch.weights.sum()

    with jax.default_matmul_precision("highest"):
        return jax.value_and_grad(mean_loss)(params)


def _params() -> Params:
    """Weights drawn on the host, so that no check depends on the device's random numbers."""
    random, shapes = np.random.default_rng(0), parameter_shapes(EXACT)
    return jax.tree.map(
        lambda leaf: random.normal(leaf.ndim == 1, MODEL.init_std, leaf.shape).astype(np.float32), shapes
    )


def _batch(rows: int) -> Batch:
    """Sequences of several documents, and of unequal numbers of targets."""
    random, shape = np.random.default_rng(0), (rows, MODEL.context + 1)
    documents = 1 + np.cumsum(random.random(shape) < 0.02, axis=1)
    lengths = random.integers(MODEL.context // 4, shape[1], size=(rows, 1))
    return shift(random.integers(256, size=shape), np.where(np.arange(shape[1]) < lengths, documents, 0))


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
