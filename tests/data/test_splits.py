import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import create_small_model, create_tiny_config, write_images
from flax import nnx
from PIL import Image

import vit_jax
from vit_jax.data.signatures import scan_split
from vit_jax.data.sources.registry import open_dataset
from vit_jax.training.config import PreprocessingConfig
from vit_jax.training.splitting import create_splits, record_assignment, require_disjoint_splits


def test_reencoded_copies_stay_in_one_split(tmp_path):
    for file in list(write_images(tmp_path, {"a": 20, "b": 20}).glob("*/*")):
        Image.open(file).save(file.with_suffix(".jpg"), quality=100)
    data, _ = create_splits(open_dataset(str(tmp_path)), None)
    assert [len({x["image"][:-4] for x in split}) for split in data.splits.values()] == [32, 4, 4]


def test_cached_signatures_follow_an_overwritten_image(tmp_path):
    split = open_dataset(str(write_images(tmp_path, {"a": 3}))).select("all")
    before = scan_split(split)
    shutil.copy(split[0]["image"], split[1]["image"])
    np.testing.assert_array_equal(scan_split(split)["hash"], before["hash"][[0, 0, 2]])


def test_overlapping_splits_are_refused():
    with pytest.raises(vit_jax.UserError, match=r"pp\.train=train .* pp\.test="):
        require_disjoint_splits(
            PreprocessingConfig(val=None, test="train[90%:]"), open_dataset("digits")
        )


def test_splits_survive_conversion_packing_and_deletion(tmp_path, capsys):
    data, run = write_images(tmp_path / "data", {"a": 20, "b": 20}), tmp_path / "run"
    record = vit_jax.train(create_tiny_config(dataset=data), run)
    assert "Classes: a (20), b (20)" in capsys.readouterr().err
    vit_jax.pack(data, packed := tmp_path / "p [1] *\\'é", size=6)
    vit_jax.convert(run, tmp_path / "model.npz")
    model = vit_jax.load(tmp_path / "model.npz")
    assert vit_jax.evaluate(model, packed)["count"] == 4
    assert vit_jax.evaluate(model, data)["loss"] == pytest.approx(record["eval/loss"], abs=1e-5)
    (data / "a/0.png").unlink()
    assert vit_jax.train(create_tiny_config(dataset=data), run) == record


def test_converting_a_wrapped_layer_is_refused(tmp_path):
    model = create_small_model("mean")
    model.head = nnx.Sequential(model.head)
    with pytest.raises(vit_jax.UserError, match="head"):
        vit_jax.convert(model, tmp_path / "out")


def test_a_missing_manifest_key_is_named(tmp_path):
    (tmp_path / "packed.json").write_text('{"vit_jax_format": 1}')
    with pytest.raises(vit_jax.UserError, match="class_names"):
        open_dataset(str(tmp_path))


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    """A run on 200 images that split them itself. Tests must not change either directory."""
    root = tmp_path_factory.mktemp("split-run")
    data = write_images(root / "data", {"a": 100, "b": 100})
    return data, root / "run", vit_jax.train(create_config(data), root / "run")


def create_config(data, **changes):
    return create_tiny_config(dataset=data, checkpoint_every=3, **changes)


@pytest.mark.parametrize("to", ["native", "hf", "timm"])
def test_a_converted_model_scores_the_held_out_images_of_a_resorted_table(split_run, tmp_path, to):
    data, run, record = split_run
    rows = [f"{file},{file.parent.name}" for file in sorted(data.glob("*/*"), reverse=True)]
    (tmp_path / "table.csv").write_text("\n".join(["path,label", *rows]))
    vit_jax.convert(run, tmp_path / "model", to=to)
    scores = vit_jax.evaluate(vit_jax.load(tmp_path / "model"), tmp_path / "table.csv")
    assert scores["count"] == 20
    assert scores["loss"] == pytest.approx(record["eval/loss"], abs=1e-4)


def test_fine_tuning_on_a_packed_copy_keeps_the_splits(split_run, tmp_path):
    data, run, _ = split_run
    vit_jax.pack(data, tmp_path / "packed", size=6)
    original, _ = create_splits(open_dataset(str(data)), None)
    inherited, _ = create_splits(open_dataset(str(tmp_path / "packed")), str(run))

    def list_stems(split):
        names = (str(getattr(x["image"], "name", x["image"])) for x in split)
        return {re.search(r"[ab]/\d+", name)[0] for name in names}

    assert list_stems(inherited.select("test")) == list_stems(original.select("test"))


def test_an_unfinished_run_is_reported_and_resumes_without_a_deleted_image(
    split_run, tmp_path, cli
):
    data, run = shutil.copytree(split_run[0], tmp_path / "data"), tmp_path / "run"
    vit_jax.train(create_config(data), run)
    shutil.rmtree(run / "checkpoints/6")
    cli("eval", run, data)
    assert "stopped at step 3 of 6" in cli.stderr
    assert re.search(r"Data:.*\b20\b", cli.stderr)
    cli("convert", run, tmp_path / "model")
    assert "stopped at step 3 of 6" in cli.stderr
    Path(create_splits(open_dataset(str(data)), None)[0].select("train")[0]["image"]).unlink()
    assert vit_jax.train(create_config(data), run)["eval/count"] == 20
    assert (run / "checkpoints/6").exists()


def test_eval_needs_a_split_when_the_run_held_nothing_out(split_run, tmp_path):
    data = split_run[0]
    vit_jax.train(create_config(data, **{"pp.test": None, "pp.val": None}), tmp_path)
    with pytest.raises(vit_jax.UserError, match="--split"):
        vit_jax.evaluate(vit_jax.load(tmp_path), data)
    assert vit_jax.evaluate(vit_jax.load(tmp_path), data, split="all")["count"] == 200


def test_duplicates_across_the_users_splits_are_counted(tmp_path, capsys):
    data = write_images(tmp_path, {"train/a": 9, "train/b": 9, "test/a": 4, "test/b": 4})
    for index in range(3):
        shutil.copy(data / f"train/a/{index}.png", data / f"test/a/copy{index}.png")
    record_assignment(PreprocessingConfig(val=None, test="test"), open_dataset(str(data)), {})
    assert re.search(r"\b3\b.*duplicate", capsys.readouterr().err)


def test_packing_on_a_full_disk_prints_a_one_line_error(
    split_run, tmp_path, cli_error, monkeypatch
):
    from vit_jax.data import packing

    # Every write to /dev/full fails with ENOSPC.
    create_writer = packing.ArrayRecordWriter
    monkeypatch.setattr(packing, "ArrayRecordWriter", lambda _, x: create_writer("/dev/full", x))
    assert "No space left" in cli_error("pack", split_run[0], tmp_path / "packed")


def test_predict_works_without_array_record(split_run):
    """array-record has no Windows build. Grain imports it on other platforms only."""
    script = "import sys, grain; "
    script += "sys.modules.update({x: None for x in sys.modules if x.startswith('array_record')}); "
    script += "from vit_jax.cli import main; sys.exit(main(sys.argv[1:]))"
    data, run, _ = split_run
    command = [sys.executable, "-c", script, "predict", run, data / "a/0.png", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["predictions"]) == 2
