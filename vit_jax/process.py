"""Process-wide settings. Importing the library changes none of them."""

import atexit
import contextlib
import gc
import logging
import multiprocessing
import os
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax.runtime import allocator


def get_cache_directory() -> Path:
    """Returns the root directory of the download, dataset and compilation caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vit-jax"


def configure_cli_process() -> None:
    """Applies the process-wide settings that the command-line interface uses."""
    tune_memory()
    reduce_gc_frequency()
    cache_compilations()
    hide_checkpoint_tracebacks()


def tune_memory() -> None:
    """Tunes memory allocation for CPU throughput. Call it before the first JAX operation."""
    import jax

    allocator.retain_freed_memory()
    # Async dispatch starts a call before the previous scratch buffer is freed, doubling memory use.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def reduce_gc_frequency() -> None:
    """Avoids repeated GC scans of the millions of objects that imports and tracing create."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def hide_checkpoint_tracebacks() -> None:
    """Suppresses the traceback that each in-flight read or write prints on a checkpoint error.

    The error itself is reported separately.
    """
    import absl.logging

    previous_hook = sys.unraisablehook

    def filter_unraisable(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            previous_hook(event)

    sys.unraisablehook = filter_unraisable
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    absl.logging.get_absl_logger().setLevel(logging.CRITICAL)


def simulate_devices(count: int) -> None:
    """Configures JAX to use simulated CPU devices.

    Args:
        count: The number of devices.
    """
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def cache_compilations() -> None:
    """Enables JAX's persistent compilation cache, unless the user has already configured it."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def block_import(name: str) -> Iterator[None]:
    """Makes importing a module fail within the context, unless it is already imported.

    Args:
        name: The module name.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault(name, None)
    try:
        yield
    finally:
        if modules[name] is None:
            del modules[name]


@contextlib.contextmanager
def hide_main_module() -> Iterator[None]:
    """Replaces `__main__` with an empty module within the context.

    Otherwise a spawned process would rerun a user script that has no `__main__` guard.
    """
    main_module, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def exit_with_parent() -> None:
    """Makes this spawned process exit when its parent does, even if the parent is killed."""

    def wait_for_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
