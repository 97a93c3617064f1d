import os
import signal
from functools import partial
from itertools import count, islice

import pytest

from jaxlm import workers
from jaxlm.errors import UserError
from jaxlm.workers import parallel_map


def test_results_come_in_order_from_several_processes_and_endless_input():
    results = list(islice(parallel_map(lambda number: (number**2, os.getpid()), count(), 2), 100))
    assert [square for square, _ in results] == [number**2 for number in range(100)]
    assert len({process for _, process in results}) == 2


def test_threads_keep_the_order_too():
    assert list(islice(parallel_map(str, count(), 3, threads=True), 100)) == list(map(str, range(100)))


def test_small_input_starts_no_process(monkeypatch):
    monkeypatch.setattr(workers.loky, "ProcessPoolExecutor", None)
    assert list(parallel_map(abs, [-1, -2], 8)) == [1, 2]


def test_the_first_error_in_the_input_is_the_one_raised():
    with pytest.raises(ValueError, match="bad 0"):
        list(parallel_map(int, [f"bad {number}" for number in range(20)], 2))


def test_a_worker_that_is_killed_gives_one_line():
    def killed_unless_in(parent, item):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(UserError, match="lack of memory"):
        list(parallel_map(partial(killed_unless_in, os.getpid()), range(20), 2))
