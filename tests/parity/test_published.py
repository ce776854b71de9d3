"""Accuracy of pretrained checkpoints on real images."""

import json

import pytest
from builders import TIMM_TINY

import vit_jax


@pytest.mark.parametrize(
    ("model", "expected_top1_count", "expected_top5_count"),
    [
        (TIMM_TINY, 336, 393),
        pytest.param("google/vit-base-patch16-224", 350, 394, marks=pytest.mark.slow),
    ],
)
def test_accuracy_matches_the_source_library(
    real_data, cli, model, expected_top1_count, expected_top5_count
):
    metrics = json.loads(cli("eval", model, real_data("imagenet-val-400"), "--json"))
    assert metrics["count"] == 400
    assert round(400 * metrics["top1"]) == pytest.approx(expected_top1_count, abs=1)
    assert round(400 * metrics["top5"]) == pytest.approx(expected_top5_count, abs=1)


@pytest.mark.slow
def test_fast_mode_reduces_b16_top1_by_at_most_one_point(real_data, cli):
    arguments = "google/vit-base-patch16-224", real_data("imagenet-val-400"), "--fast", "--json"
    assert round(400 * json.loads(cli("eval", *arguments))["top1"]) >= 350 - 4


@pytest.mark.slow
def test_finetune_reaches_94_percent_on_cifar(real_data, tmp_path):
    config = vit_jax.read_config("finetune", {"dataset": real_data("cifar10-12k")})
    assert vit_jax.train(config, tmp_path)["eval/top1"] >= 0.94


@pytest.mark.slow
def test_finetune_at_384_px_predicts_dataset_class_names(real_data, tmp_path, cli):
    dataset = real_data("flowers-150")
    flags = [f"--config.dataset={dataset}", "--config.pp.crop=384"]
    cli("train", "--config=finetune", "--workdir", tmp_path, *flags)
    test_dataset = real_data("flowers-1000")
    assert vit_jax.evaluate(vit_jax.load(tmp_path), test_dataset)["top1"] > 0.85
    image = min((dataset / "sunflowers").iterdir())
    assert cli("predict", tmp_path, image, "--top-k=1").split()[-1] == "sunflowers"


@pytest.mark.slow
def test_imagenet_21k_weights_fine_tune_and_embed_but_do_not_predict(
    real_data, tmp_path, cli_error
):
    source, dataset = "google/vit-base-patch16-224-in21k", real_data("flowers-150")
    assert "have no head" in cli_error("predict", source, dataset)
    assert vit_jax.embed(vit_jax.load(source), dataset, split="train[:5]")["features"].shape == (
        5,
        768,
    )
    fields = {"pretrained": source, "dataset": dataset, "pp.crop": 96, "total_steps": 30}
    assert vit_jax.train(vit_jax.read_config("finetune", fields), tmp_path)["eval/top1"] > 0.6
