"""Downloads from gs:// and HTTP URLs, against a loopback server."""

import http.server
import threading
import urllib.parse

import pytest
from builders import (
    GOLDEN_DIRECTORY,
    assert_weights_bitwise_equal,
    read_metric_records,
    write_images,
)
from etils import epath

import vit_jax
from vit_jax import UserError
from vit_jax.formats import downloads

AUGREG_NAME = "R_Ti_16-i21k-300ep-lr_0.001-aug_none-wd_0.03-do_0.0-sd_0.0"
GOLDEN_NAME_BY_PATH = {
    "/vit_models/imagenet21k/ViT-B_16.npz": "vit",
    "/vit_models/imagenet21k+imagenet2012/R50+ViT-B_16.npz": "hybrid",
    f"/vit_models/augreg/{AUGREG_NAME}.npz": "hybrid",
    "/truncated.npz": "vit",
}


@pytest.fixture
def server(monkeypatch, tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(path := urllib.parse.unquote(self.path))
            if path not in GOLDEN_NAME_BY_PATH and path != "/page.npz":
                return self.send_error(403 if "private" in path else 404)
            body = (
                (GOLDEN_DIRECTORY / f"{GOLDEN_NAME_BY_PATH[path]}.npz").read_bytes()
                if path in GOLDEN_NAME_BY_PATH
                else b"<html>"
            )
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:999] if path == "/truncated.npz" else body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(downloads, "_BACKOFF_SECONDS", 0)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("scheme", ["gs", "http"])
def test_file_is_downloaded_once(server, scheme):
    host = "gs:/" if scheme == "gs" else server.url
    for _ in range(2):
        model = vit_jax.load(f"{host}/vit_models/imagenet21k+imagenet2012/R50+ViT-B_16.npz")
        assert_weights_bitwise_equal(model, vit_jax.load(GOLDEN_DIRECTORY / "hybrid.npz"))
    assert len(server.requested_paths) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("truncated.npz", "stopped after 999"),
        ("page.npz", "complete .npz"),
        ("no.npz?key=secret", "404"),
    ],
)
def test_failed_download_leaves_cache_empty(server, tmp_path, name, message):
    with pytest.raises(UserError, match=message) as error:
        vit_jax.load(f"{server.url}/{name}")
    assert "secret" not in str(error.value)
    assert not list((tmp_path / "cache/vit-jax/weights").iterdir())


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_is_retried_and_resumed(server, supports_ranges):
    content, ranges = (GOLDEN_DIRECTORY / "vit.npz").read_bytes(), []

    class FlakyHandler(server.RequestHandlerClass):
        def do_GET(self):
            ranges.append(self.headers["Range"])
            if len(ranges) == 1:
                return self.send_error(503)
            if len(ranges) == 2:
                return  # Closes the connection without a response.
            is_partial = supports_ranges and self.headers["If-Range"] == '"v1"'
            body = content[int(ranges[-1][6:-1]) :] if is_partial else content
            self.send_response(206 if is_partial else 200)
            self.send_header("ETag", '"v1"')
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:999] if len(ranges) == 3 else body)

    server.RequestHandlerClass = FlakyHandler
    assert downloads.download_npz(f"{server.url}/flaky.npz").read_bytes() == content
    assert ranges == [None, None, None, "bytes=999-"]


def test_missing_file_is_not_retried(server):
    with pytest.raises(UserError, match="404"):
        downloads.download_npz(f"{server.url}/missing.npz")
    assert len(server.requested_paths) == 1


def test_private_bucket_falls_back_to_credentials(server, monkeypatch):
    authenticated_path = epath.Path(GOLDEN_DIRECTORY / "vit.npz")
    monkeypatch.setattr(epath, "Path", {"gs://private/a.npz": authenticated_path}.__getitem__)
    assert vit_jax.load("gs://private/a.npz").spec.depth == 12


@pytest.mark.slow
@pytest.mark.parametrize("config", ["configs/vit.py:b16,cifar10", "configs/augreg.py:R_Ti_16"])
def test_google_configs_download_and_fine_tune_published_models(server, tmp_path, cli, config):
    data = write_images(tmp_path / "data", {"train/a": 50, "train/b": 50, "test/a": 3})
    fields = {"dataset": data, "pp.crop": 48, "batch": 8, "total_steps": 12, "warmup_steps": 2}
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    cli("train", "--config", config, "--workdir", tmp_path / "run", *flags)
    first_metrics, *_, last_metrics = read_metric_records(tmp_path / "run")
    assert last_metrics["train/loss"] < first_metrics["train/loss"]
    assert len(server.requested_paths) == 1
