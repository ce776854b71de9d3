import json

import numpy as np
import pytest
from builders import (
    create_tiny_config,
    read_metric_records,
    read_train_losses,
    wait_for_success,
    write_config,
    write_images,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vit_jax
from vit_jax import UserError


def test_a_run_writes_its_config_metrics_events_and_checkpoints(digits_run):
    assert json.loads((digits_run / "config.json").read_text())["total_steps"] == 40
    records = read_metric_records(digits_run)
    assert [record["step"] for record in records] == [1, 10, 15, 20, 30, 40]
    assert records[-1]["train/loss"] < records[0]["train/loss"] == pytest.approx(np.log(10))
    assert all(record["train/images_per_second"] > 0 for record in records)
    assert records[-1]["eval/count"] == 360
    events = EventAccumulator(str(digits_run)).Reload().Scalars("train/loss")
    assert [event.value for event in events] == read_train_losses(digits_run)
    assert all(0 <= record["train/input_wait"] <= 1 for record in records)
    assert Image.open(digits_run / "batch.png").width > 500
    assert sorted(directory.name for directory in (digits_run / "checkpoints").iterdir()) == [
        "30",
        "40",
    ]


def test_a_finished_run_returns_its_metrics_without_training(digits_run):
    before = read_metric_records(digits_run)
    config = create_tiny_config(total_steps=40, progress_every=10, checkpoint_every=15)
    assert vit_jax.train(config, digits_run) == before[-1]
    assert read_metric_records(digits_run) == before


def test_a_directory_of_other_files_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="is not a run"):
        vit_jax.train(create_tiny_config(), tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_corrupt_test_image_loses_no_training(tmp_path):
    data = write_images(tmp_path / "data", {f"{s}/{c}": 8 for s in ("train", "test") for c in "ab"})
    png = (data / "test/a/3.png").read_bytes()  # Its header stays valid, so only decoding fails.
    (data / "test/a/3.png").write_bytes(png[:41] + bytes(99) + png[140:])
    with pytest.raises(UserError, match=r"test/a/3\.png"):
        vit_jax.train(create_tiny_config(dataset=data), tmp_path / "run")
    assert (tmp_path / "run/checkpoints/6").exists()
    (data / "test/a/3.png").unlink()
    assert vit_jax.train(create_tiny_config(dataset=data), tmp_path / "run")["eval/count"] == 15
    assert [record["step"] for record in read_metric_records(tmp_path / "run")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]

    (data / "train/a/3.png").unlink()
    with pytest.raises(UserError, match=r"training images .* have changed"):
        vit_jax.train(create_tiny_config(dataset=data), tmp_path / "run")


def test_a_run_stores_its_automatic_splits(tmp_path, cli):
    data, run = write_images(tmp_path / "data", {"dark": 20, "[light]": 30}), tmp_path / "run"
    record = vit_jax.train(create_tiny_config(dataset=data, total_steps=30), run)
    assert (record["val/count"], record["eval/count"]) == (5, 5)

    moved = data.rename(tmp_path / "moved")
    write_images(moved, {"dark/added": 50}, seed=1)
    scores = json.loads(cli("eval", run, moved, "--json"))
    assert scores["count"] == 5
    assert scores["loss"] == pytest.approx(record["eval/loss"], abs=1e-5)

    others = write_images(tmp_path / "others", {"dark": 20, "[light]": 30}, seed=2)
    assert json.loads(cli("eval", run, others, "--json"))["count"] == 50
    assert "[light]" in cli("predict", run, others / "[light]/0.png", "--top-k=1").split()


def test_a_run_stores_explicit_split_slices(tmp_path):
    data = write_images(tmp_path / "data", {"a": 20, "b": 20})
    slices = {"pp.train": "train[:75%]", "pp.test": "train[75%:]"}
    assert (
        vit_jax.train(create_tiny_config(dataset=data, **slices), tmp_path / "run")["eval/count"]
        == 10
    )
    assert vit_jax.evaluate(vit_jax.load(tmp_path / "run"), data)["count"] == 10


@pytest.mark.parametrize("channels", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_other_channel_counts_train_and_predict(tmp_path, channels):
    rng = np.random.default_rng(0)
    for index in range(40):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(50, size=(11, 13, channels), dtype=np.uint8)
        pixels[..., -1] += 200 * (index % 2)
        np.save(directory / f"{index}.npy", pixels)
    changes = {"model.channels": channels, "pp.random_crop": "mild", "total_steps": 30}
    vit_jax.train(create_tiny_config(dataset=tmp_path / "data", **changes), tmp_path / "run")
    assert vit_jax.predict(vit_jax.load(tmp_path / "run"), [pixels])[0][0]["label"] == "b"


def test_fine_tuning_resizes_resets_the_head_and_logs_it(digits_run, tmp_path, cli):
    data = write_images(tmp_path / "data", {"cat": 10, "dog": 10})
    fields = dict(pretrained=digits_run, dataset=data, batch=8, dtype="float32")
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    flags += ["--config.pp.crop=12x16", "--noconfig.pp.flip"]
    cli("train", "--config=finetune", "--workdir", tmp_path / "run", *flags)
    assert "replaced by zeros for 2 outputs" in cli.stderr
    assert read_train_losses(tmp_path / "run")[0] == pytest.approx(np.log(2))
    description = vit_jax.load(tmp_path / "run").description
    assert (description.class_names, description.spec.image_size) == (("cat", "dog"), (12, 16))


def test_a_users_own_model_trains_from_their_own_file(tmp_path, launch):
    (tmp_path / "mine.py").write_text(
        "import vit_jax\n"
        "from vit_jax.layers.block import Block\n"
        "from vit_jax.layers.mlp import Mlp\n"
        "from vit_jax.models.vit import ViT\n"
        "def pooling_block(spec, index, rngs):\n"
        "    pool = lambda x, first: (x.mean(1, keepdims=True) - x)[:, :first]\n"
        "    return Block(spec.width, pool, Mlp(spec.width, spec.mlp_width, rngs=rngs))\n"
        "vit_jax.register('Mine', lambda spec, rngs: ViT(spec, rngs, pooling_block), 'ViT-Ti/4')\n"
    )
    config = write_config(tmp_path, **{"model.name": "Mine"})
    config.write_text("import mine\n" + config.read_text())
    run = tmp_path / "run"
    trained = json.loads(
        wait_for_success(launch("train", "--config", config, "--workdir", run, "--json"))
    )
    scores = wait_for_success(
        launch("eval", run, "digits", "--json", "--import", tmp_path / "mine.py")
    )
    assert json.loads(scores)["loss"] == pytest.approx(trained["eval/loss"], abs=1e-5)
    with pytest.raises(UserError, match=r"'Mine', which is not registered.*--import"):
        vit_jax.load(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["R26+ViT-S/32", "BiT-R50x1"])
def test_hybrids_and_resnets_train_and_fine_tune_like_any_vit(tmp_path, name):
    data = write_images(tmp_path / "data", {"dark": 20, "light": 20})
    config = create_tiny_config(dataset=data, total_steps=25, dtype="bfloat16", **{"pp.crop": 16})
    encoder = config["model"] if "ViT" in name else {}
    config["model"] = encoder | {"name": name, "units": "1,1", "stem_width": 32}
    assert vit_jax.train(config, tmp_path / "a")["eval/top1"] == 1
    config |= {"pretrained": tmp_path / "a", "model": {}, "pp": {"crop": 32}, "dtype": "float32"}
    assert vit_jax.train(config, tmp_path / "b")["eval/top1"] == 1
