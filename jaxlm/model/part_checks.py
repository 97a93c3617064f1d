"""A check that each of a user's parts is used."""

import contextlib
from collections.abc import Iterator
from typing import Any

from flax import linen as nn

from jaxlm.errors import UserError
from jaxlm.model.config import ModelConfig
from jaxlm.model.layers import Positions
from jaxlm.model.parts import own_classes


@contextlib.contextmanager
def requiring_own_parts(config: ModelConfig) -> Iterator[None]:
    """The trace in here must call each of the user's parts. Their block or attention may pass one over."""
    calls: set[tuple[type, str]] = set()

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        calls.add((type(context.module), context.method_name))
        return method(*args, **kwargs)

    with nn.intercept_methods(record) if config.user_code else contextlib.nullcontext():
        yield
    for (role, part), kind in zip(config.own_parts.items(), own_classes(config), strict=True):
        # Calls are not seen of a function, nor of a class that a transform such as `nn.remat` made.
        is_seen = isinstance(kind, type) and not kind.__module__.startswith("flax.")
        if role == "block" or not (is_seen and getattr(config.parts, role)):
            continue
        called = {name for module, name in calls if issubclass(module, kind)}
        if role == "positions" and getattr(kind, "embed", None) is Positions.embed:
            called -= {"embed", "setup"}  # the decoder calls it, whatever the layers do
        if not called:
            raise UserError(
                f"Nothing calls {part.code}, so it would have no effect. "
                f'In your block or attention, build it with make_part(self.config, "{role}", OUR_CLASS).'
            )
