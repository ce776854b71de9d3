"""A workdir in a bucket, against an emulator on loopback."""

import json
import os
import socket
import time
import urllib.parse
import urllib.request

import pytest
from builders import create_tiny_config, read_metric_records, wait_for_success, write_config

import vit_jax

pytestmark = pytest.mark.peers
RUN = "gs://runs/digits"


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Returns a function that lists the bucket. Credential lookups reach a closed port."""
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    host = f"http://127.0.0.1:{port}"
    settings = dict.fromkeys(
        ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], "127.0.0.1:9"
    )
    settings |= dict(STORAGE_EMULATOR_HOST=host, TENSORSTORE_GCS_HTTP_URL=host, EPATH_USE_TF="0")
    settings |= dict(FSSPEC_GCS='{"token": "anon"}', GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    settings |= dict(NO_GCE_CHECK="true", CLOUDSDK_CONFIG=str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()

    def list_objects():
        with urllib.request.urlopen(f"{host}/storage/v1/b/runs/o") as response:
            return [item["name"] for item in json.load(response).get("items", [])]

    yield list_objects
    server.stop()


@pytest.fixture
def short_lease(tmp_path):
    """A file for --import that shortens the wait for a workdir's lock."""
    file = tmp_path / "short_lease.py"
    file.write_text("from vit_jax import locking\nlocking._LEASE_RENEWAL_SECONDS = 0.5\n")
    return file


def test_a_run_in_a_bucket_is_locked_resumes_after_sigkill_and_loads(
    bucket, short_lease, tmp_path, launch
):
    fields = dict(total_steps=1200, checkpoint_every=300, progress_every=100)
    arguments = (
        "train",
        "--config",
        write_config(tmp_path, **fields),
        "--workdir",
        RUN,
        "--import",
        short_lease,
    )
    first = launch(*arguments, "--config.checkpoint_every=5")
    while not any(name.endswith("/10/commit_success.txt") for name in bucket()):
        assert first.poll() is None, first.communicate()
        time.sleep(0.1)
    assert "Another process is training" in launch(*arguments).communicate(timeout=100)[1]
    first.kill()

    output, stderr = launch(*arguments, "--json").communicate(timeout=300)
    assert "Resuming from step" in stderr
    expected = vit_jax.train(create_tiny_config(**fields), tmp_path / "local")
    assert json.loads(output)["eval/loss"] == expected["eval/loss"], stderr
    scores = json.loads(wait_for_success(launch("eval", RUN, "digits", "--json")))
    assert scores["loss"] == pytest.approx(expected["eval/loss"], abs=1e-5)

    names = {name.removeprefix("digits/") for name in bucket()}
    assert {"config.json", "batch.png", "metrics.jsonl"} <= names
    assert {x.split("/")[1] for x in names if x.startswith("checkpoints/")} == {"900", "1200"}
    address = f"{os.environ['STORAGE_EMULATOR_HOST']}/runs/digits/metrics.jsonl"
    with urllib.request.urlopen(address) as lines:
        steps = [json.loads(line)["step"] for line in lines]
    assert steps == sorted(set(steps))
    assert {record["step"] for record in read_metric_records(tmp_path / "local")} <= set(steps)


def test_a_run_in_a_bucket_is_forked_extended_and_recovers_from_damage(
    bucket, short_lease, tmp_path, launch
):
    fields = dict(decay_type="constant", warmup_steps=1, cooldown_steps=2)

    def run_command(*arguments):
        return json.loads(wait_for_success(launch(*arguments, "--json", "--import", short_lease)))

    first = run_command("train", "--config", write_config(tmp_path, **fields), "--workdir", RUN)
    expected = vit_jax.train(create_tiny_config(**fields, total_steps=10), tmp_path / "local")
    longer = "train", f"--config={RUN}/config.json", "--config.total_steps=10"
    fork = run_command(*longer, f"--config.fork_from={RUN}", "--workdir=gs://runs/fork")
    extension = run_command(*longer, f"--workdir={RUN}")
    assert fork["eval/loss"] == extension["eval/loss"] == expected["eval/loss"]
    archived = run_command("eval", f"{RUN}/branches/6", "digits")
    assert archived["loss"] == pytest.approx(first["eval/loss"], abs=1e-5)

    name = urllib.parse.quote("digits/checkpoints/10/weights/manifest.ocdbt", safe="")
    address = f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/b/runs/o/{name}"
    urllib.request.urlopen(urllib.request.Request(address, method="DELETE")).close()
    assert run_command(*longer, f"--workdir={RUN}")["eval/loss"] == expected["eval/loss"]
    assert any(name.startswith("digits/damaged/10-") for name in bucket())
