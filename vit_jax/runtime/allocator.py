"""Tunes glibc's allocator for XLA's large CPU buffers. No effect with other C libraries."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MADV_HUGEPAGE = 14
_MIN_TRACKED_BYTES = 2**27  # Smaller blocks move often, and duplicating one is cheap.
_tuned_libc: list[ctypes.CDLL] = []


@functools.cache
def retain_freed_memory() -> None:
    """Stops glibc from releasing XLA's large buffers to the OS: page faults slow a CPU step."""
    with contextlib.suppress(OSError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # Only the main arena retains blocks above 64 MB. With an accelerator the host has no such
        # blocks, and the decoding and compilation threads would contend for a single arena's lock.
        if not _may_have_accelerator():
            libc.mallopt(_M_ARENA_MAX, 1)
            _request_huge_pages(libc)
            _tuned_libc.append(libc)


def _request_huge_pages(libc: ctypes.CDLL) -> None:
    """Extends the heap with uncommitted virtual memory, and marks it with MADV_HUGEPAGE."""
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def _may_have_accelerator() -> bool:
    """Checks without initializing JAX, whose threads would create their own arenas."""
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"


def release_freed_memory() -> None:
    """Releases free heap memory to the OS. Call it between workloads with different block sizes."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


class ScratchMemory:
    """Prevents a step's scratch buffer from being resident twice.

    Any small allocation next to the freed block can make that block too small for the next aligned
    allocation. glibc then allocates a new block, and the old block's pages stay resident.

    Args:
        size: The size of the scratch buffer in bytes.
    """

    def __init__(self, size: int):
        self._size, self._address = size + 128, 0
        self._libc = _tuned_libc[0] if _tuned_libc and size >= _MIN_TRACKED_BYTES else None

    def trim_if_relocated(self) -> None:
        """Releases free heap memory if the buffer's address has moved. Call it before each step."""
        if self._libc and (address := self._libc.malloc(ctypes.c_size_t(self._size))):
            self._libc.free(ctypes.c_void_p(address))
            if abs(address - self._address) > self._size / 2:
                release_freed_memory()
            self._address = address
