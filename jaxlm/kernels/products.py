"""The products with weights and with the cache, where nearly all the time goes.

A decode step has so few rows that it takes as long as reading the weights does. On CPU, XLA picks the
routine by how a product is written, so for few rows it is written in the way that measured fastest. It uses
a CPU's bfloat16 instructions only for a float32 result, and a left factor that is not transposed.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_ROWS = 16
FEW_QUERIES = 4


def full_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Products traced in here are true float32, if `dtype` is. GPUs and TPUs would round their factors."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def as_matrix(x: Float[Array, "*tokens width"]) -> Float[Array, "tokens width"]:
    """A row per token. With more axes, XLA on CPU transposes in memory for each weight's gradient."""
    return x.reshape(-1, x.shape[-1])


def project_to_vocabulary(
    hidden: Float[Array, "... width"], head: Float[Array, "vocab width"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "... vocab"]:
    rows, head = hidden.reshape(-1, hidden.shape[-1]), head.astype(hidden.dtype)
    with full_precision(hidden.dtype):
        if 1 < len(rows) <= FEW_ROWS and _is_float32_on_cpu(rows):  # a left factor is read as it lies
            logits = jax.lax.optimization_barrier(head @ _as_columns(rows)).T
            return logits.reshape(*hidden.shape[:-1], -1)
        result = jnp.float32 if _is_bfloat16_on_cpu(rows) else dtype
        return jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=result).astype(dtype)


def product_per_head(
    subscripts: str,
    rows: Float[Array, "batch heads rows _"],
    matrices: Float[Array, "batch heads _ _"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "batch heads rows _"]:
    """An `einsum` of each head's rows with its keys or values."""
    product = functools.partial(jnp.einsum, subscripts, preferred_element_type=dtype)
    count = rows.shape[2]
    if count <= FEW_QUERIES and _is_float32_on_cpu(rows):  # for a single row, nothing is packed first
        return jnp.concatenate([product(row, matrices) for row in jnp.split(rows, count, axis=2)], axis=2)
    return product(rows, matrices)


def project(
    x: Float[Array, "... width"], kernel: Float[Array, "width features"]
) -> Float[Array, "... features"]:
    """`x @ kernel`."""
    return _project_rows(as_matrix(x), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def project_transposed(
    x: Float[Array, "... width"], kernel: Float[Array, "features width"]
) -> Float[Array, "... features"]:
    """`x @ kernel.T`. For a few tokens a GPU is faster so, since each sum runs along memory."""
    return jnp.einsum("tw,fw->tf", as_matrix(x), kernel).reshape(*x.shape[:-1], len(kernel))


def apart(x: Array, count: int) -> Sequence[Array]:
    """The input of several products. Given one array, XLA on a GPU would join their kernels at every step."""
    return (x,) * count if jax.default_backend() == "cpu" else _apart(x, count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _apart(x: Array, count: int) -> Sequence[Array]:
    return jax.lax.optimization_barrier((x,) * count)


_apart.defjvp(lambda count, primals, tangents: (_apart(primals[0], count), tuple(tangents) * count))


def finished(product: Float[Array, "batch time features"]) -> Float[Array, "batch time features"]:
    """A decode step's product, written to memory. A GPU would slowly redo its sum in the cache's write."""
    is_step = product.ndim == 3 and product.shape[1] <= FEW_ROWS and jax.default_backend() != "cpu"
    return jax.lax.optimization_barrier(product) if is_step else product


def _project_rows(
    rows: Float[Array, "rows width"], kernel: Float[Array, "width features"]
) -> Float[Array, "rows features"]:
    width, features = kernel.shape
    if len(rows) > FEW_ROWS and _is_bfloat16_on_cpu(rows):
        return _bfloat16_product(rows, kernel)
    if len(rows) <= FEW_ROWS and _is_float32_on_cpu(rows):
        if len(rows) == 1 and width % 2 == 0:  # one product runs on one core, and a batch of two on two
            return (rows.reshape(2, 1, -1) @ kernel.reshape(2, -1, features)).sum(axis=0)
        if len(rows) > 2:  # columns go to Eigen, which streams the kernel where YNNPACK strides through it
            return jax.lax.dot_general(_as_columns(rows), kernel, (((0,), (0,)), ((), ())))
    return rows @ kernel


def sum_over_rows(left: Float[Array, "rows a"], right: Float[Array, "rows b"]) -> Float[Array, "a b"]:
    """`left.T @ right` in float32, for a weight's gradient."""
    if not _is_bfloat16_on_cpu(left):
        return jnp.einsum("ra,rb->ab", left, right, preferred_element_type=jnp.float32)
    return _in_memory(jnp.matmul(_in_memory(left.T), right, preferred_element_type=jnp.float32))


@jax.custom_vjp
def _bfloat16_product(
    rows: Float[Array, "rows width"], kernel: Float[Array, "width features"]
) -> Float[Array, "rows features"]:
    return jnp.matmul(rows, kernel, preferred_element_type=jnp.float32).astype(rows.dtype)


def _bfloat16_gradients(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, kernel = factors
    of_rows = jnp.einsum("rf,wf->rw", gradient, kernel, preferred_element_type=jnp.float32)
    return of_rows.astype(rows.dtype), sum_over_rows(rows, gradient).astype(kernel.dtype)


_bfloat16_product.defvjp(lambda *factors: (_bfloat16_product(*factors), factors), _bfloat16_gradients)


def _in_memory(matrix: Float[Array, "a b"]) -> Float[Array, "a b"]:
    """No transposition is folded across this. XLA would widen such a product's factors, or fail to run it."""
    return jax.lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)


def _is_bfloat16_on_cpu(array: Array) -> bool:
    return array.dtype == jnp.bfloat16 and jax.default_backend() == "cpu"


def _is_float32_on_cpu(array: Array) -> bool:
    return array.dtype == jnp.float32 and jax.default_backend() == "cpu"


def _as_columns(rows: Float[Array, "rows width"]) -> Float[Array, "width rows"]:
    """Transposed in memory: the barrier keeps XLA from folding that into the product."""
    return jax.lax.optimization_barrier(rows.T)
