"""Downloads .npz files from gs:// and https:// URLs into a cache."""

import hashlib
import http.client
import os
import shutil
import ssl
import tempfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path
from typing import IO, Any

import rich.progress

from vit_jax.console import console, log_info
from vit_jax.errors import UserError, summarize_error
from vit_jax.process import get_cache_directory

_READ_TIMEOUT_SECONDS = 60
_MAX_ATTEMPTS = 6
_BACKOFF_SECONDS = 0.5  # Doubles after each failed attempt.
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def download_npz(url: str) -> Path:
    """Downloads an .npz file, unless it is cached.

    Args:
      url: A gs://, https:// or http:// URL.

    Returns:
      The path of the cached file.
    """
    url_parts = urllib.parse.urlsplit(url)
    display_url = url.partition("?")[0]  # The query string may contain a credential.
    if url_parts.scheme not in ("gs", "https", "http"):
        raise UserError(f"Cannot read {display_url}. Pass a path, gs://... or https://...")
    file = (
        get_cache_directory() / "weights" / f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.npz"
    )
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    log_info(f"Downloading {display_url}")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent) as staging_directory:
        partial_file = Path(staging_directory, file.name)
        try:
            (_download_from_bucket if url_parts.scheme == "gs" else _download_from_web)(
                url, partial_file
            )
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"Cannot download {display_url}: {summarize_error(error)}") from error
        if not zipfile.is_zipfile(partial_file):  # For example, a login page.
            raise UserError(f"{display_url} did not return a complete .npz file.")
        partial_file.replace(file)
    return file


def _download_from_web(url: str, target: Path) -> None:
    """Retries transient failures, and resumes with a range request if the server supports it."""
    import tenacity

    validator = None  # The ETag or Last-Modified value of the partial download in `target`.

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(_BACKOFF_SECONDS),
        reraise=True,
    )
    def download_remainder() -> None:
        nonlocal validator
        headers: dict[str, str] = {}
        if validator and (offset := target.stat().st_size):
            headers = {"Range": f"bytes={offset}-", "If-Range": validator}
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=_READ_TIMEOUT_SECONDS)
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            target.write_bytes(b"")
            validator = response.headers["ETag"] or response.headers["Last-Modified"]
        _append_stream(response, response.length, target)

    download_remainder()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _TRANSIENT_STATUS_CODES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    is_interrupted = isinstance(
        cause, ConnectionError | TimeoutError | http.client.IncompleteRead | ssl.SSLEOFError
    )
    return is_interrupted and not isinstance(cause, ConnectionRefusedError)


def _download_from_bucket(url: str, target: Path) -> None:
    """Tries an anonymous request first, so that a public bucket needs no credentials."""
    host = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
    try:
        return _download_from_web(f"{host}/{urllib.parse.quote(url.removeprefix('gs://'))}", target)
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403):
            raise
    from etils import epath

    try:
        path: Any = epath.Path(url)
        source, size = path.open("rb"), path.stat().length
    except Exception as error:  # The cloud libraries share no base class for their errors.
        raise OSError(
            f"not public, and authentication failed ({summarize_error(error)})"
        ) from error
    target.write_bytes(b"")
    _append_stream(source, size, target)


def _append_stream(source: IO[bytes], size: int | None, target: Path) -> None:
    progress_reader = rich.progress.wrap_file(
        source,  # type: ignore[arg-type]
        size or 0,
        description="",
        console=console,
        transient=True,
        disable=not (size and console.is_terminal),
    )
    with source, progress_reader as stream, target.open("ab") as output:
        expected_size = output.tell() + (size or 0)
        shutil.copyfileobj(stream, output, 2**20)
        if size and output.tell() != expected_size:
            raise ConnectionError(
                f"it stopped after {output.tell():,} of {expected_size:,} bytes. Try again."
            )
