import json
import subprocess
import sys

import jax
import pytest
from builders import write_config, write_images
from PIL import Image

import vit_jax


def test_help_does_not_import_jax():
    code = (
        "import sys, contextlib, vit_jax.cli as cli\n"
        "for command in [[], *([name] for name in cli._COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): cli.main([*command, '--help'])\n"
        "assert 'jax' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    assert b"--top-k" in output


def test_the_vision_transformer_command_line_trains(tmp_path):
    flags = [f"--workdir={tmp_path}/run", f"--config={write_config(tmp_path)}", "--json"]
    result = subprocess.run([sys.executable, "-m", "vit_jax.main", *flags], capture_output=True)
    assert json.loads(result.stdout)["step"] == 6


def test_the_demo_reaches_95_percent_and_is_a_model(tmp_path, cli):
    record = json.loads(cli("train", "--config=demo", "--workdir", tmp_path, "--json"))
    assert record["eval/top1"] >= 0.95
    assert "from 8x8 to 16x16" in cli.stderr
    assert f"{record['eval/top1']:.2%}" in cli("eval", tmp_path, "digits")


def test_predict_prints_a_line_for_each_image(digits_run, tmp_path, cli):
    write_images(tmp_path, {"a": 2, "b": 1})
    output = cli(
        "predict", digits_run, tmp_path / "a", tmp_path / "b/0.png", "--json", "--top-k=99"
    )
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["path"][-7:] for line in lines] == ["a/0.png", "a/1.png", "b/0.png"]
    probabilities = [x["probability"] for x in lines[0]["predictions"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert all(x["label"] == str(x["index"]) for x in lines[0]["predictions"])


def test_paths_pil_images_and_arrays_have_equal_predictions(digits_run, tmp_path):
    file = write_images(tmp_path, {"a": 1}, size=(20, 30)) / "a/0.png"
    pixels = vit_jax.read_image(file)
    images = [file, str(file), Image.open(file), pixels, pixels / 255]
    first, *others = vit_jax.predict(vit_jax.load(digits_run), images, batch=1)
    assert others == [first] * 4


@pytest.mark.slow
def test_models_lists_sizes_and_costs(cli):
    models = {row.pop("name"): row for row in json.loads(cli("models", "--json"))}
    assert models["ViT-S/16"] == {"params": 22_050_664, "gflops": 9.2, "image_size": 224}


def test_models_filters_by_substring(cli, cli_error):
    _, row = cli("models", "swin-t").splitlines()
    assert row.split()[:2] == ["Swin-T", "28,288,354"]
    assert "No model has 'swim'" in cli_error("models", "swim")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.bacth=4", "Did you mean 'batch'"),
        ("--config.model.name=ViT-Q/16", "no model named 'ViT-Q/16'"),
        ("--config.model.dpeth=2", "Did you mean 'model.depth'"),
        ("--config.dataset=/no/such/folder", "no directory or file /no/such/folder"),
        ("--config.dataset={empty}", "no images"),
        ("--config.pretrained=/no/such/run", "no weights at '/no/such/run'"),
        ("--config.pretrained={empty}", "contains no run"),
        ("--config.accum_steps=5", "batch=64 does not divide"),
        ("--config.pp.crop=30", "Patch size 4 does not divide image size 30"),
        ("--config.first_stage.pp.crop=30", "Patch size 4 does not divide image size 30"),
        ("--config.pp.test=tset", "no split 'tset'"),
        ("--config.model.num_classes=3", "set by the dataset"),
        ("--batch=4", "--config.FIELD=VALUE"),
    ],
)
def test_invalid_flags_print_one_line_before_compilation(
    tmp_path, cli_error, monkeypatch, flags, message
):
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(jax, "jit", None)
    flag = flags.format(empty=tmp_path / "empty")
    assert message in cli_error("train", "--config=demo", "--workdir", tmp_path / "run", flag)
    assert not (tmp_path / "run").exists()


def test_invalid_inference_flags_print_one_line(digits_run, tmp_path, cli_error):
    write_images(tmp_path, {"cat": 1})
    assert "no file or directory nope.jpg" in cli_error("predict", digits_run, "nope.jpg")
    assert "at least 1" in cli_error("predict", digits_run, tmp_path, "--top-k=0")
    assert "at least 1" in cli_error("eval", digits_run, "digits", "--batch=0")
    assert "does not divide" in cli_error("eval", digits_run, "digits", "--image-size=10")
    assert "such as 224" in cli_error("eval", digits_run, "digits", "--image-size=big")
    assert "no class 'cat'" in cli_error("eval", digits_run, tmp_path)
    assert "required" in cli_error("eval", digits_run)
    assert "invalid choice" in cli_error("trian")
