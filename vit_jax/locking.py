"""Mutual exclusion between processes that use one workdir."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from vit_jax.console import log_info
from vit_jax.errors import UserError
from vit_jax.filesystem import is_gcs_path

_LEASE_RENEWAL_SECONDS = 10.0


def lock_workdir(workdir: Path) -> contextlib.AbstractContextManager:
    """Returns a context that holds the lock, and raises UserError if another process has it."""
    return _hold_lease(workdir) if is_gcs_path(workdir) else _hold_file_lock(workdir)


@contextlib.contextmanager
def _hold_file_lock(workdir: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise _create_locked_error(workdir) from None
    with lock:
        yield


@contextlib.contextmanager
def _hold_lease(workdir: Path) -> Iterator[None]:
    """Buckets have no locks, so the owner rewrites a token, which expires if the owner dies."""
    file, released = workdir / ".lease", threading.Event()

    def read_token() -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return file.read_text()
        return None

    def write_token() -> str:
        file.write_text(token := uuid.uuid4().hex)
        return token

    def renew_periodically() -> None:
        while not released.wait(_LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # The lease survives one failed renewal.
                write_token()

    if existing_token := read_token():
        log_info(f"Checking whether another process is still training in {workdir}.")
        time.sleep(3 * _LEASE_RENEWAL_SECONDS)
        if read_token() not in (existing_token, None):
            raise _create_locked_error(workdir)
    token = write_token()
    time.sleep(_LEASE_RENEWAL_SECONDS / 5)  # If two processes race, the later write wins.
    if read_token() != token:
        raise _create_locked_error(workdir)
    (renewer := threading.Thread(target=renew_periodically, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        file.unlink(missing_ok=True)


def _create_locked_error(workdir: Path) -> UserError:
    return UserError(f"Another process is training in {workdir}. Use a new workdir.")
