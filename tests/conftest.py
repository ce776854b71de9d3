import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from vit_jax.data.sources import file_cache

# The tests share a compilation cache that is separate from the user's.
if "VIT_JAX_TEST_CACHE" not in os.environ:
    _cache_directory = tempfile.TemporaryDirectory(prefix="vit-jax-tests-")
    os.environ["VIT_JAX_TEST_CACHE"] = _cache_directory.name
_worker_id = os.environ.get("PYTEST_XDIST_WORKER", "main")
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(os.environ["VIT_JAX_TEST_CACHE"], _worker_id)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"  # No test reaches a real bucket.

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """A function that extracts a named archive from the directory VIT_JAX_TEST_DATA."""
    extraction_directory = tmp_path_factory.mktemp("data")

    def extract_archive(name):
        if not os.environ.get("VIT_JAX_TEST_DATA"):
            pytest.skip("needs real images: set VIT_JAX_TEST_DATA (see docs/development.md)")
        if not (extraction_directory / name).exists():
            with tarfile.open(Path(os.environ["VIT_JAX_TEST_DATA"], f"{name}.tar.gz")) as archive:
                archive.extractall(extraction_directory, filter="data")
        return extraction_directory / name

    return extract_archive


@pytest.fixture(autouse=True)
def _isolate_data_cache(monkeypatch):
    monkeypatch.setattr(
        file_cache, "get_cache_directory", lambda: Path(os.environ["VIT_JAX_TEST_CACHE"])
    )


@pytest.fixture
def cli(capsys):
    """A function that runs a command in-process and returns stdout. It also sets `.stderr`."""
    from vit_jax.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        stdout, run_command.stderr = capsys.readouterr()
        assert exit_code == 0, run_command.stderr
        return stdout

    return run_command


@pytest.fixture
def cli_error(capsys):
    """A function that runs a command, asserts a one-line user error, and returns that line."""
    from vit_jax.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert (exit_code, stdout) == (2, "")
        assert stderr.count("vit-jax: error: ") == 1
        assert stderr.splitlines()[-1].startswith("vit-jax: error: ")
        return stderr.splitlines()[-1]

    return run_command


@pytest.fixture
def launch():
    """A function that starts a command in a subprocess, on simulated CPU devices."""
    processes = []

    def start_command(*arguments, devices=1):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "vit_jax", *map(str, arguments)]
        pipe = subprocess.PIPE
        processes.append(
            subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)
        )
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def launch_pair(launch):
    """A function that starts a command as a two-process distributed job on loopback."""

    def start_command(*arguments, devices=1):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            coordinator = f"127.0.0.1:{listener.getsockname()[1]}"
        flags = "--distributed", "--coordinator", coordinator, "--num-processes=2"
        return [launch(*arguments, *flags, "--process-id", i, devices=devices) for i in (0, 1)]

    return start_command


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """The workdir of a finished run. Tests must not modify it."""
    from builders import create_tiny_config

    import vit_jax

    workdir = tmp_path_factory.mktemp("digits") / "run"
    vit_jax.train(
        create_tiny_config(total_steps=40, progress_every=10, checkpoint_every=15), workdir
    )
    return workdir
