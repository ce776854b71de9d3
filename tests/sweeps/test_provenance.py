"""A relaunched sweep never mixes trials of different data or code."""

import runpy
import shutil

import pytest
from builders import write_images

import vit_jax
from vit_jax import UserError
from vit_jax.sweeps.code_fingerprint import fingerprint_code
from vit_jax.sweeps.file_fingerprint import fingerprint_files

EXPERIMENT = """
import functools

import vit_jax
from flax import nnx
from vit_jax.sweeps import Experiment, Stage, grid

SCALE = 2

class Network(nnx.Module):
    def __init__(self, spec, rngs):
        self.width = spec.width

    def __call__(self, pixels, key=None):
        return SCALE * pixels

def compute_score(offset):
    return 10 + offset

def run_action(recipe, directory, offset):
    return {"score": compute_score(offset)}

vit_jax.register("Provenance", lambda spec, rngs: Network(spec, rngs), "ViT-Ti/4")

def get_experiment(scale):
    settings = {"dataset": "data", "model.name": "Provenance"}
    action = functools.partial(run_action, offset=1)
    return Experiment("", [Stage("a", settings, [grid({"seed": [0]})], action=action)])
"""


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provenance")
    write_images(directory / "data", {"a": 2, "b": 2})
    (directory / "study.py").write_text(EXPERIMENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert vit_jax.sweep("study.py", "sweep")[0]["results"]["score"] == 11
    return directory


@pytest.fixture
def relaunch(finished_sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(finished_sweep)

    def run(old="", new=""):
        assert old in EXPERIMENT
        (tmp_path / "study.py").write_text(EXPERIMENT.replace(old, new))
        sweep = shutil.copytree("sweep", tmp_path / "sweep")
        return vit_jax.sweep(tmp_path / "study.py", sweep)

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE * pixels", "SCALE + pixels", "the code of model.name=Provenance"),
        ("SCALE = 2", "SCALE = 3", "the code of model.name=Provenance"),
        ("ViT-Ti/4", "ViT-S/4", "the code of model.name=Provenance"),
        ("10 + offset", "20 + offset", "the stage's action"),
        ("offset=1", "offset=2", "the stage's action"),
        (", action=action", "", "the stage's action"),
    ],
)
def test_changed_code_is_rejected_by_name(relaunch, old, new, expected):
    with pytest.raises(UserError, match=f"^{expected} changed after .*seed=0"):
        relaunch(old, new)


def test_changed_data_is_rejected_by_name(relaunch, finished_sweep):
    write_images(finished_sweep / "data", {"a": 2, "b": 2}, seed=1)
    try:
        with pytest.raises(UserError, match=r"^the content of dataset changed"):
            relaunch()
    finally:
        write_images(finished_sweep / "data", {"a": 2, "b": 2})


def test_comments_and_line_numbers_are_not_changes(relaunch):
    assert relaunch("    return 10", "\n    # A comment.\n    return 10")[0]["state"] == "finished"


@pytest.mark.slow
def test_a_value_added_to_an_axis_is_not_a_change(relaunch):
    assert [trial["state"] for trial in relaunch("[0]", "[0, 1]")] == ["finished"] * 2


def test_a_function_reached_through_a_module_is_fingerprinted(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "provenance_layers.py").write_text("RATE = 1\ndef apply(x): return RATE * x\n")
    (tmp_path / "main.py").write_text("import provenance_layers as m\nbuild = lambda: m.apply(1)\n")
    namespace = runpy.run_path(str(tmp_path / "main.py"))
    before = fingerprint_code(namespace["build"])
    namespace["m"].RATE = 2
    assert fingerprint_code(namespace["build"]) != before


def test_the_images_of_a_table_count_and_its_location_does_not(tmp_path):
    data = write_images(tmp_path / "data", {"images": 2})
    (data / "labels.csv").write_text("path,label\nimages/0.png,a\nimages/1.png,b\n")
    before = fingerprint_files(str(data / "labels.csv"))
    copy = shutil.copytree(data, tmp_path / "copy")
    assert fingerprint_files(str(copy / "labels.csv")) == before
    write_images(copy, {"images": 2}, seed=1)
    assert fingerprint_files(str(copy / "labels.csv")) != before
