"""The package, installed outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run([str(x) for x in command], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, route):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, source = [tmp_path / "venv/bin/pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if route == "wheel":
        ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
        shutil.copytree(ROOT, tmp_path / "copy", ignore=ignored)
        run(*pip, "wheel", "--no-deps", "./copy", cwd=tmp_path)
        [source] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-compile", source, cwd=tmp_path)
    command = ["venv/bin/vit-jax", "train", "--config=demo", "--workdir=run", "--json"]
    assert json.loads(run(*command, cwd=tmp_path))["eval/top1"] >= 0.95
