"""Graceful preemption: SIGTERM or Ctrl-C to any one host stops all of them at the same step."""

import signal
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class StopRequest:
    """Defers signals: inside the `with` block one is only noted, and leaving the block acts on it."""

    def __init__(self, mesh: Mesh) -> None:
        self._received = self._agreed = 0
        self._handlers: dict[int, Any] = {}
        self._one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._largest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._vote: jax.Array | int = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            self._handlers = {
                kind: signal.signal(kind, self._note) for kind in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for kind, handler in self._handlers.items():
            signal.signal(kind, handler)
        # A host that acted on a signal that the others have not seen would leave them waiting.
        kind = self._agreed if jax.process_count() > 1 else self._received
        if kind and not error:
            raise KeyboardInterrupt if kind == signal.SIGINT else SystemExit(128 + kind)

    def is_agreed(self) -> bool:
        """Whether to stop. Ask every step: hosts vote through devices, and read the count a step late."""
        if jax.process_count() == 1:
            return bool(self._received)
        mine = np.array([self._received], np.int32)
        votes = jax.make_array_from_callback((self._one_each.num_devices,), self._one_each, lambda _: mine)
        earlier, self._vote = self._vote, self._largest(votes)
        self._agreed = int(earlier)
        return bool(self._agreed)

    def _note(self, kind: int, frame: object) -> None:
        self._received = kind
