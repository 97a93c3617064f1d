"""Multi-host runs: joining a cluster, and broadcasting and gathering small values between hosts."""

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import distributed  # its key-value store has no public name

from jaxlm.errors import UserError
from jaxlm.progress import console

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
TIMEOUT_MS = 7 * 24 * 3600 * 1000
"""The first host may prepare a corpus for days. A dead host is found by its heartbeat, not by this."""
LOOPBACK = ("localhost:", "127.", "[::1]:")

_keys = itertools.count()


def join(
    coordinator: str | None = None,
    hosts: int | None = None,
    host: int | None = None,
    cluster: str | None = None,
) -> None:
    """Join the other hosts, before JAX computes anything. JAX probes a `cluster` only if one is named."""
    if not cluster and not (coordinator and ":" in coordinator and hosts and host in range(hosts)):
        raise UserError(
            "Several hosts need --cluster, or all of --coordinator ADDRESS:PORT, --hosts N "
            "and a --host from 0 to N-1."
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM outside the loop
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method=cluster or "deactivate",
            coordinator_bind_address=coordinator if (coordinator or "").startswith(LOOPBACK) else None,
            shutdown_timeout_seconds=60,
        )
    except (KeyError, ValueError) as error:  # outside a job, its variables are missing
        raise UserError(
            f"Cannot join the hosts ({error!r}). Start inside a {cluster} job, or give --coordinator."
        ) from error
    console.quiet = not is_first_host()


def is_first_host() -> bool:
    return jax.process_index() == 0


def from_first_host(work: Callable[[], T]) -> T:
    """Run `work` on the first host, and broadcast its result, which JSON must hold, or its error."""
    if jax.process_count() == 1:
        return work()
    name = _next_key()
    if not is_first_host():
        outcome = json.loads(_coordinator().blocking_key_value_get(name, TIMEOUT_MS))
        if "error" in outcome:
            raise UserError(outcome["error"])
        return outcome["result"]
    try:
        result = work()
    except Exception as error:
        _coordinator().key_value_set(name, json.dumps({"error": str(error)}))
        raise
    _coordinator().key_value_set(name, json.dumps({"result": result}))
    return result


def first_host_first(work: Callable[[], T]) -> T:
    """Run `work` on the first host and then on the others, which so find the files that it made."""
    results = []
    from_first_host(lambda: results.append(work()))
    return results[0] if results else work()


def gatherer() -> Gather:
    """Make an all-gather for one use. It involves no device, so any thread may call it."""
    if jax.process_count() == 1:
        return lambda value: [value]
    name, host, hosts = _next_key(), jax.process_index(), range(jax.process_count())

    def gather(value: T) -> list[T]:
        _coordinator().key_value_set(f"{name}-{host}", json.dumps(value))
        return [
            json.loads(_coordinator().blocking_key_value_get(f"{name}-{each}", TIMEOUT_MS)) for each in hosts
        ]

    return gather


def _next_key() -> str:
    """A fresh key in the coordinator's store. Hosts run the same code, so they count alike."""
    return f"jaxlm-{next(_keys)}"


def _coordinator() -> Any:
    return distributed.global_state.client
