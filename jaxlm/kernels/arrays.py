"""The arrays that every form of attention takes."""

from collections.abc import Callable

from jaxtyping import Array, Float

from jaxlm.kernels.masks import Mask

Queries = Float[Array, "batch heads time head_size"]
Keys = Float[Array, "batch kv_heads keys head_size"]
Kernel = Callable[[Queries, Keys, Keys, Mask], Queries]
