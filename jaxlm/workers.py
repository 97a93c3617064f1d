"""The one worker pool: a function over many inputs, on this machine's cores or on a Dask cluster."""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import cloudpickle
import loky
from loky.process_executor import TerminatedWorkerError

from jaxlm.errors import UserError
from jaxlm.progress import console

Input = TypeVar("Input")
Result = TypeVar("Result")
Workers = int | str | None
"""How many processes, None for one on every core, or the address of a Dask scheduler."""

# With fewer inputs than this, the work is over before a new process is ready.
WORTH_STARTING = 12
# Results come out in order, so this many for each worker may wait behind a slow one.
WAITING_PER_WORKER = 8
ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_function: Callable[[Any], Any]


def parallel_map(
    function: Callable[[Input], Result],
    inputs: Iterable[Input],
    workers: Workers = None,
    threads: bool = False,
) -> Iterator[Result]:
    """Like `map`: in order, and holding only a few inputs at a time. Each worker gets `function` once.

    `threads` start at once, and serve a function that seldom holds the interpreter's lock.
    """
    if isinstance(workers, str):
        return _on_cluster(function, iter(inputs), workers)
    count = workers or loky.cpu_count()
    return _on_threads(function, inputs, count) if threads else _on_cores(function, iter(inputs), count - 1)


def in_order(futures: Iterable[Future[Result]], ahead: Callable[[], int]) -> Iterator[Result]:
    """Yield results in order. Lazy `futures` are submitted only so far `ahead` of the one waited for."""
    waiting: deque[Future[Result]] = deque()
    for future in futures:
        waiting.append(future)
        while len(waiting) > ahead():
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _on_threads(function: Callable[[Input], Result], inputs: Iterable[Input], count: int) -> Iterator[Result]:
    pool = ThreadPoolExecutor(count)
    try:
        futures = (pool.submit(function, item) for item in inputs)
        yield from in_order(futures, ahead=lambda: WAITING_PER_WORKER * count)
    finally:
        pool.shutdown(cancel_futures=True)


def _on_cores(function: Callable[[Input], Result], inputs: Iterator[Input], helpers: int) -> Iterator[Result]:
    """Map on this process and its helpers, which loky spawns without importing the caller's script."""
    ahead = deque(islice(inputs, WORTH_STARTING if helpers else 0))
    if len(ahead) < WORTH_STARTING:
        yield from map(function, chain(ahead, inputs))
        return

    # Bytes cross the pipe at once, so this process does not wait for each helper's imports in turn.
    setup = cloudpickle.dumps(function), os.getpid()
    pool = loky.ProcessPoolExecutor(helpers, initializer=_start_helper, initargs=setup, env=ONE_THREAD)
    results: deque[Future[Result]] = deque()
    try:
        while ahead:
            item = ahead.popleft()
            ahead.extend(islice(inputs, 1))
            # The queue runs down with the inputs, so that all the workers end together.
            if sum(not each.done() for each in results) < min(2 * helpers + 1, len(ahead) * helpers):
                results.append(pool.submit(_call, item))
            else:
                results.append(_call_here(function, item))
            while results and (results[0].done() or len(results) > WAITING_PER_WORKER * (helpers + 3)):
                yield results.popleft().result()
        while results:
            yield results.popleft().result()
    except TerminatedWorkerError as error:
        raise UserError(
            "A worker process was stopped, most likely for lack of memory. "
            "Run the command again, with fewer workers or shorter documents."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _call_here(function: Callable[[Input], Result], item: Input) -> Future[Result]:
    """Run in this process. An error waits its turn, so that the first in the input is the one reported."""
    result: Future[Result] = Future()
    try:
        result.set_result(function(item))
    except Exception as error:
        result.set_exception(error)
    return result


def _start_helper(function: bytes, parent: int) -> None:
    global _function
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _function = pickle.loads(function)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)


def _on_cluster(
    function: Callable[[Input], Result], inputs: Iterator[Input], address: str
) -> Iterator[Result]:
    """Map on Dask. The function and inputs travel inside tasks, so a lost worker's tasks can run again."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise UserError("Workers on a cluster need Dask. Run `pip install 'jaxlm[dask]'`.") from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Dask scheduler answers at {address}. Give its address, as in tcp://HOST:8786, "
            "or a number of processes."
        ) from error
    with client:
        shared = client.submit(pickle.loads, cloudpickle.dumps(function), pure=False)
        if not client.nthreads():
            console.print(f"The scheduler at {address} has no workers yet. Waiting for one to join.")
        futures: Iterator[Any] = (
            client.submit(_call_pickled, shared, cloudpickle.dumps(item), pure=False) for item in inputs
        )
        try:
            yield from in_order(futures, lambda: WAITING_PER_WORKER * max(1, sum(client.nthreads().values())))
        except KilledWorker as error:
            raise UserError(
                "One piece of work stopped every worker that took it, most likely for lack of memory. "
                "Give the workers more, or use shorter documents."
            ) from error


def _call_pickled(function: Callable[[Any], Result], item: bytes) -> Result:
    """The item is pickled, since Dask would search a list of records for tasks."""
    return function(pickle.loads(item))
