"""Caps on memory and time, for fuzzing."""

import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

SECONDS, SPARE_BYTES = 10, 2 << 30


@contextmanager
def capped():
    """Processor time and not the clock's, so that a busy machine fails nothing."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if (status := Path("/proc/self/status")).exists():
        used = int(re.search(r"VmData:\s*(\d+)", status.read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES, before[1]))
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it hangs"))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)
