"""Variants of the config files and tensor names that transformers and timm write."""

import json

import huggingface_hub
import numpy as np
import pytest
from builders import (
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_random_pixels,
    create_small_model,
    write_images,
)
from PIL import Image
from scipy.special import expit

import vit_jax
from vit_jax import UserError

IMAGES = [Image.new("RGB", (40, 50), color) for color in ("red", "blue")]


def export_model(directory, to, **changes):
    model = create_small_model("vit", depth=1, **changes)
    vit_jax.convert(model, directory / to, to=to)
    return model, directory / to


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def predict_scores(model):
    return [row[0]["probability"] for row in vit_jax.predict(model, IMAGES)]


def test_single_output_is_scored_by_sigmoid(tmp_path):
    model = vit_jax.load(export_model(tmp_path, "hf", num_classes=1)[1])
    logits = compute_model_logits(model, vit_jax.preprocess(model, IMAGES))[:, 0]
    np.testing.assert_allclose(predict_scores(model), expit(logits), atol=1e-5)
    data = write_images(tmp_path / "data", {"tabby, cat": 4})
    logits = compute_model_logits(model, vit_jax.preprocess(model, sorted(data.glob("*/*"))))[:, 0]
    scores = vit_jax.evaluate(model, data, split="all")
    assert scores["top1"] == np.mean(logits >= 0)
    assert scores["loss"] == pytest.approx(-np.log(expit(logits)).mean(), abs=1e-5)


@pytest.mark.parametrize("to", ["native", "npz", "hf", "timm"])
def test_regression_returns_raw_outputs_after_conversion(tmp_path, to):
    source, directory = export_model(tmp_path, "hf", num_classes=1)
    update_json(directory / "config.json", problem_type="regression")
    vit_jax.convert(directory, tmp_path / "copy", to=to)
    model = vit_jax.load(tmp_path / "copy")
    assert (model.description.regression, model.description.task) == (True, "regression")
    expected = compute_model_logits(source, vit_jax.preprocess(source, IMAGES))[:, 0]
    values = [value for row in vit_jax.predict(model, IMAGES) for value in row["values"].values()]
    np.testing.assert_allclose(values, expected, atol=1e-5)
    with pytest.raises(UserError, match="has no feature"):
        vit_jax.evaluate(model, "digits")


def test_processor_size_is_used(tmp_path):
    _, directory = export_model(tmp_path, "hf")
    expected = vit_jax.load(directory, image_size=(64, 48))
    size = {"height": 64, "width": 48}
    update_json(directory / "preprocessor_config.json", size=size, do_center_crop=False)
    assert_weights_bitwise_equal(model := vit_jax.load(directory), expected)
    assert vit_jax.preprocess(model, IMAGES).shape == (2, 64, 48, 3)


def test_dynamic_timm_input_size_is_used(tmp_path):
    _, directory = export_model(tmp_path, "timm")
    expected = vit_jax.load(directory, image_size=64)
    config = json.loads((directory / "config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": [3, 64, 64], "fixed_input_size": False}
    config["model_args"]["dynamic_img_size"] = True
    update_json(directory / "config.json", **config)
    assert_weights_bitwise_equal(vit_jax.load(directory), expected)


def test_activation_aliases_and_integer_shortest_edge_are_parsed(tmp_path):
    _, directory = export_model(tmp_path, "hf")
    update_json(directory / "preprocessor_config.json", size=40, crop_size=32)
    for name, expected in {"gelu_fast": "tanh", "gelu_python": "exact"}.items():
        update_json(directory / "config.json", hidden_act=name)
        description = vit_jax.load(directory).description
        assert (description.spec.gelu, description.preprocessing.resize) == (expected, "short-side")


def test_legacy_timm_labels_are_read(tmp_path):
    _, directory = export_model(tmp_path, "timm")
    update_json(directory / "config.json", label_names=None, labels=["ant", "bee", "cow"])
    assert vit_jax.load(directory).description.class_names == ("ant", "bee", "cow")


def test_rectangular_hf_export_states_the_preprocessing_difference(tmp_path):
    notes = vit_jax.convert(create_small_model("wide"), tmp_path / "out", to="hf")["notes"]
    assert "squashes images to 20x50 px" in notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 10**9}, "width is limited to 16,777,216, not 1,000,000,000"),
        ({"intermediate_size": 1e30}, "mlp_width"),
        ({"id2label": {"2000000000": "cat"}}, "index 2000000000, but the head has 3 outputs"),
        ({"id2label": {"cat": "0"}}, "index cat"),
    ],
)
def test_out_of_range_config_value_is_rejected(tmp_path, changes, message):
    _, directory = export_model(tmp_path, "hf")
    update_json(directory / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        vit_jax.load(directory)


@pytest.mark.parametrize("config", [{"model_type": "convnext"}, {"architecture": "convnext_tiny"}])
def test_unsupported_hub_model_is_rejected_before_downloading_weights(
    tmp_path, monkeypatch, config
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    requested_patterns = []

    def download_snapshot(model_id, allow_patterns, **_):
        requested_patterns.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    with pytest.raises(UserError, match=rf"^owner/model.*{next(iter(config.values()))}"):
        vit_jax.load("owner/model")
    assert requested_patterns == ["config.json"]


def assert_same_logits(model, reference_model):
    import torch

    pixels = np.asarray(create_random_pixels(model))
    with torch.no_grad():
        expected = reference_model.eval()(torch.tensor(pixels).permute(0, 3, 1, 2)).logits.numpy()
    np.testing.assert_allclose(compute_model_logits(model, pixels), expected, atol=1e-4)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["ViT", "DeiT", "Swin"])
def test_transformers_5_tensor_names_are_read(tmp_path, family):
    import torch
    import transformers

    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    if family == "Swin":
        sizes = dict(embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=2)
    config = getattr(transformers, f"{family}Config")(image_size=32, **sizes)
    reference_model = getattr(transformers, f"{family}ForImageClassification")(config)
    torch.manual_seed(0)
    for parameter in reference_model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference_model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_logits(vit_jax.load(tmp_path), reference_model)


@pytest.mark.peers
@pytest.mark.parametrize("save_original_format", [True, False])
def test_timm_export_round_trips_through_transformers(tmp_path, save_original_format):
    import transformers

    model, directory = export_model(tmp_path, "timm")
    reference_model = transformers.AutoModelForImageClassification.from_pretrained(directory)
    assert_same_logits(model, reference_model)
    reference_model.save_pretrained(tmp_path / "wrapper", save_original_format=save_original_format)
    copy = vit_jax.load(tmp_path / "wrapper")
    assert_weights_bitwise_equal(copy, model)
    assert copy.description == model.description
