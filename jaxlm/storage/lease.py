"""A lease with heartbeats, as a lock on object storage. It compares no clocks.

Each holder creates the next numbered object, which only one can do, and rewrites it every few seconds.
A newcomer watches the last one: if it changes, the holder lives.
"""

import contextlib
import itertools
import threading
import time

from fsspec import AbstractFileSystem

from jaxlm.progress import console

BEAT_SECONDS = 5.0
SILENT_BEATS = 6
RELEASED = b"released"


class Lease:
    def __init__(self, files: AbstractFileSystem, folder: str) -> None:
        self._files, self._folder, self._number = files, folder, 0
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def take(self) -> bool:
        last = max((int(key.rpartition("/")[2]) for key in self._files.find(self._folder)), default=0)
        if last and self._is_alive(last):
            return False
        self._number = last + 1
        try:
            self._files.pipe_file(self._key(self._number), b"0", mode="create")
        except FileExistsError:
            return False
        self._heartbeat.start()
        return True

    def is_lost(self) -> bool:
        """Whether another has taken over, as when this holder was suspended or cut off."""
        return self._files.exists(self._key(self._number + 1))

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        self._write(RELEASED)

    def _is_alive(self, number: int) -> bool:
        first = self._files.cat_file(self._key(number))
        if first == RELEASED:
            return False
        console.print(
            f"Watching for up to {SILENT_BEATS * BEAT_SECONDS:.0f} s whether the last run is alive."
        )
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            now = self._files.cat_file(self._key(number))
            if now != first:
                return now != RELEASED
        return False

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(BEAT_SECONDS):
                return
            self._write(str(count).encode())

    def _write(self, content: bytes) -> None:
        with contextlib.suppress(Exception):  # a missed beat at worst lets the lease lapse; `is_lost` tells
            self._files.pipe_file(self._key(self._number), content)

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number}"
