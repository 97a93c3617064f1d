"""An array in a bucket, read a range at a time. It takes no room on the disk, and little in memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

CACHE_BYTES = 1 << 28
BYTES_PER_ENTRY = 256
"""Roughly what Python spends on a cached range beside its content."""
REQUESTS_AT_ONCE = 32
"""One request covers all the ranges of a host's part of a batch."""

Range = tuple[int, int]


class RangeCache:
    """An LRU cache of one file's byte ranges, including those still on their way."""

    def __init__(self, read: Callable[[Sequence[Range]], list[bytes]]) -> None:
        self._read, self._readers = read, ThreadPoolExecutor(REQUESTS_AT_ONCE)
        self._entries: OrderedDict[Range, tuple[Future[list[bytes]], int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def request(self, ranges: Sequence[Range]) -> list[tuple[Future[list[bytes]], int]]:
        """Start reading ranges. Returns, for each, the future reply that will hold it and its index there."""
        with self._lock:
            if missing := [each for each in dict.fromkeys(ranges) if each not in self._entries]:
                reply = self._readers.submit(self._read, missing)
                self._entries.update((each, (reply, number)) for number, each in enumerate(missing))
                self._bytes += sum(map(_cost, missing))
            for each in ranges:
                self._entries.move_to_end(each)
            found = [self._entries[each] for each in ranges]
            while self._bytes > CACHE_BYTES:
                self._bytes -= _cost(self._entries.popitem(last=False)[0])
        return found


def _cost(byte_range: Range) -> int:
    return byte_range[1] - byte_range[0] + BYTES_PER_ENTRY


@dataclass(frozen=True, eq=False)
class RangedArray:
    """Stands in for a one-dimensional memory map. A slice of it is a NumPy array, and is read at once."""

    cache: RangeCache
    dtype: np.dtype
    items: range
    """The indices in the file that it covers."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, span: slice) -> np.ndarray:
        if not isinstance(span, slice) or span.step not in (None, 1):
            raise TypeError("An array in a bucket is read in slices, such as tokens[start:stop].")
        ranges = self._ranges([span])
        if not ranges:
            return np.empty(0, self.dtype)
        ((reply, number),) = self.cache.request(ranges)
        return np.frombuffer(reply.result()[number], self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def take(self, indices: np.ndarray, mode: str = "raise") -> np.ndarray:
        """As `np.take`, reading each run of consecutive indices as one range."""
        if mode == "wrap":
            indices = indices % len(self)
        elif not ((indices >= 0) & (indices < len(self))).all():
            raise IndexError(f"The array has {len(self):,} items.")
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        return np.concatenate([self[run[0] : run[-1] + 1] for run in runs])

    def read_ahead(self, spans: Iterable[slice]) -> None:
        """Start reading, all at once, slices that will be asked for."""
        self.cache.request(self._ranges(spans))

    def _ranges(self, spans: Iterable[slice]) -> list[Range]:
        stretches, size = (self.items[span] for span in spans), self.dtype.itemsize
        return [(each.start * size, each.stop * size) for each in stretches if each]


def view(array: Any, span: slice) -> Any:
    """A stretch of a memory map or of a `RangedArray`, without reading it."""
    if isinstance(array, RangedArray):
        return RangedArray(array.cache, array.dtype, array.items[span])
    return array[span]
