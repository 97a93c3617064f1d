"""Tuning glibc's allocator. On CPU, XLA allocates all of a step's scratch memory anew at every step."""

import ctypes
import platform

import jax

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def reuse_step_memory() -> None:
    """Keep freed blocks of up to 2 GiB in this process, so that a step need not fault its pages in afresh.

    It holds for the whole process. Call it before JAX first computes anything.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt, largest = ctypes.CDLL(None).mallopt, 2**31 - 1
    if mallopt(M_MMAP_THRESHOLD, largest):  # before glibc 2.35, it refuses
        mallopt(M_TRIM_THRESHOLD, largest)
        # Only the main thread's heap grows past 64 MiB, so steps must start there.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def release_freed_memory() -> None:
    """Give freed pages back to the system. A step's one large block cannot reuse what earlier stages left."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
