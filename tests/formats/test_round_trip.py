"""Round trips through every format."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from builders import (
    GOLDEN_DIRECTORY,
    SMALL_MODELS,
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_random_pixels,
    create_small_model,
)

import vit_jax
from vit_jax import UserError
from vit_jax.checkpoints.checkpoint import Checkpoint, deserialize_description
from vit_jax.checkpoints.resizing import replace_head
from vit_jax.formats import hub
from vit_jax.formats.export import onnx, stablehlo

UNSUPPORTED_MESSAGES = {
    ("npz", "distilled"): "distillation token",
    ("hf", "mean"): "does not support mean pooling",
    ("hf", "tanh-head"): "does not support pre_logits",
    ("hf", "hybrid"): "cannot store a Hybrid",
    ("hf", "bit"): "cannot store a BiT",
    ("timm", "tanh-head"): "does not support pre_logits",
    ("timm", "headless"): "does not support pre_logits",
    ("timm", "hybrid"): r"deviation \+ epsilon",
    ("timm", "bit"): "only the public BiTs",
}


@pytest.mark.parametrize("kind", sorted(set(SMALL_MODELS) - {"sincos"}))
@pytest.mark.parametrize("to", ["native", "npz", "hf", "timm"])
def test_round_trip_preserves_weights_and_description_or_is_rejected(tmp_path, to, kind):
    model = create_small_model(kind)
    if (to, kind) in UNSUPPORTED_MESSAGES:
        with pytest.raises(UserError, match=UNSUPPORTED_MESSAGES[to, kind]):
            vit_jax.convert(model, tmp_path / "out", to=to)
        assert not list(tmp_path.iterdir())
        return
    assert vit_jax.convert(model, tmp_path / "out", to=to)["difference"] == 0
    copy = vit_jax.load(tmp_path / "out")
    assert_weights_bitwise_equal(copy, model)
    assert copy.description == model.description
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def read_exported_description(path, to):
    if to == "onnx":
        properties = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
        return deserialize_description({k: json.loads(v) for k, v in properties.items()}, path)
    if to == "stablehlo":
        return deserialize_description(json.loads((path / "metadata.json").read_text()), path)
    return vit_jax.load(path).description


@pytest.mark.parametrize("task", ["regression", "custom"])
@pytest.mark.parametrize("to", ["native", "npz", "hf", "timm", "onnx", "stablehlo"])
def test_task_fields_round_trip_and_are_reset_with_the_head(tmp_path, to, task):
    model = create_small_model("vit", depth=1)
    default_description = dataclasses.replace(model.description, class_names=())
    model.description = dataclasses.replace(
        model.description,
        class_names=("age", "height", "weight"),
        regression=task == "regression",
        task=task,
        task_options='{"loss": "huber", "scales": [1.5, 2]}',
    )
    vit_jax.convert(model, tmp_path / "out", to=to)
    assert read_exported_description(tmp_path / "out", to) == model.description
    assert replace_head(Checkpoint.from_model(model), 3).description == default_description


@pytest.mark.parametrize("to", ["npz", "hf", "timm"])
def test_sincos_positions_are_materialized_with_a_note(tmp_path, to):
    result = vit_jax.convert(create_small_model("sincos"), tmp_path / "out", to=to)
    assert "sincos positions are written as a table" in result["notes"][0]


@pytest.mark.parametrize("kind", SMALL_MODELS)
def test_onnx_has_dynamic_batch_size_and_metadata(tmp_path, kind):
    model = create_small_model(kind)
    vit_jax.convert(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = create_random_pixels(model, batch_size=5, seed=1)
    expected = compute_model_logits(model, pixels)
    for batch in (1, 5):
        [actual] = session.run(None, {"pixels": pixels[:batch]})
        np.testing.assert_allclose(actual, expected[:batch], atol=1e-4)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert tuple(metadata["class_names"]) == model.description.class_names
    assert metadata["preprocessing"]["crop_fraction"] == 0.8


def test_large_onnx_model_uses_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_EMBEDDED_WEIGHT_BYTES", 0)
    model = create_small_model("mean")
    assert "a.onnx.data" in vit_jax.convert(model, tmp_path / "a.onnx")["notes"][-1]
    actual = onnx.run_model(tmp_path / "a.onnx", create_random_pixels(model))
    np.testing.assert_allclose(
        actual, compute_model_logits(model, create_random_pixels(model)), atol=1e-4
    )
    (tmp_path / "a.onnx").unlink()
    with pytest.raises(UserError, match=r"a\.onnx\.data already exists"):
        vit_jax.convert(model, tmp_path / "a.onnx")


@pytest.mark.parametrize("kind", ["wide", "hybrid"])
def test_stablehlo_has_dynamic_batch_size(tmp_path, kind):
    model = create_small_model(kind)
    vit_jax.convert(model, tmp_path / "out", to="stablehlo")
    pixels = create_random_pixels(model, batch_size=5, seed=1)
    np.testing.assert_allclose(
        stablehlo.run_model(tmp_path / "out", pixels),
        compute_model_logits(model, pixels),
        atol=1e-4,
    )
    assert ".py" not in (tmp_path / "out/model.mlir").read_text()


def test_convert_command_reports_changes_and_required_settings(tmp_path, cli):
    flags = ["--image-size=48x64", "--patch-size=16", "--channels=1", "--num-classes=4"]
    output = cli(
        "convert",
        GOLDEN_DIRECTORY / "vit.npz",
        tmp_path / "a/b",
        *flags,
        "--position-resize=bicubic",
    )
    for modify in ("32x32 to 48x64", "8 to 16", "4x4 to 3x4 (bicubic)", "among 1", "pre_logits"):
        assert modify in output
    vit_jax.convert(create_small_model("mean"), tmp_path / "mean")
    assert "gelu=exact (Google's code has tanh)" in cli(
        "convert", tmp_path / "mean", tmp_path / "m.npz"
    )
    assert "set their eps to 0.001" in cli(
        "convert", tmp_path / "mean", tmp_path / "t", "--to=timm"
    )


def test_conversion_with_mismatched_outputs_is_discarded(tmp_path, monkeypatch):
    write = hub.write_tensors
    monkeypatch.setattr(hub, "write_tensors", lambda to, x: write(to, {k: 2 * x[k] for k in x}))
    with pytest.raises(UserError, match="differ from the source's"):
        vit_jax.convert(create_small_model("mean"), tmp_path / "out", to="timm")
    assert not list(tmp_path.iterdir())


def test_converted_run_has_identical_logits_and_class_names(digits_run, tmp_path):
    vit_jax.convert(digits_run, tmp_path / "out")
    run, copy = vit_jax.load(digits_run), vit_jax.load(tmp_path / "out")
    np.testing.assert_array_equal(
        compute_model_logits(copy, create_random_pixels(run)),
        compute_model_logits(run, create_random_pixels(run)),
    )
    assert copy.description.class_names == tuple("0123456789")


def test_weights_without_trained_head_embed_but_do_not_classify(tmp_path, cli, cli_error):
    arrays = dict(np.load(GOLDEN_DIRECTORY / "vit.npz"))
    np.savez(
        tmp_path / "i21k.npz", **{k: x * (not k.startswith("head")) for k, x in arrays.items()}
    )
    assert "The head is removed" in cli(
        "convert", tmp_path / "i21k.npz", tmp_path / "hf", "--to=hf"
    )
    for name, cause in (("i21k.npz", "all zeros"), ("hf", "no head")):
        assert cause in cli_error("eval", tmp_path / name, "digits")
        with pytest.raises(UserError, match=cause):
            vit_jax.predict(vit_jax.load(tmp_path / name), np.zeros((8, 8, 3), np.uint8))
    npz_embeddings, hf_embeddings = (
        vit_jax.embed(vit_jax.load(tmp_path / x), "digits", split="test")
        for x in ("i21k.npz", "hf")
    )
    np.testing.assert_array_equal(npz_embeddings["features"], hf_embeddings["features"])


@pytest.fixture(scope="module")
def exported_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for to in ("native", "hf", "timm"):
        vit_jax.convert(create_small_model("vit", depth=2), root / to, to=to)
    return root


def create_json_editor(name, **changes):
    def edit(directory):
        (directory / name).write_text(
            json.dumps(json.loads((directory / name).read_text()) | changes)
        )

    return edit


def create_tensor_editor(modify):
    def edit(directory):
        arrays = safetensors.numpy.load((directory / "model.safetensors").read_bytes())
        modify(arrays)
        safetensors.numpy.save_file(arrays, directory / "model.safetensors")

    return edit


def truncate_largest_file(directory):
    file = max((x for x in directory.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    file.write_bytes(file.read_bytes()[:1000])


def replace_with_pickle(directory):
    (directory / "model.safetensors").unlink()
    (directory / "pytorch_model.bin").write_bytes(pickle.dumps(print))


@pytest.mark.parametrize(
    ("to", "corrupt", "message"),
    [
        ("hf", truncate_largest_file, "truncated"),
        ("native", truncate_largest_file, "Cannot read the checkpoint"),
        ("hf", replace_with_pickle, "Pickles"),
        ("hf", create_tensor_editor(lambda x: x.pop("vit.layernorm.bias")), "lack layernorm.bias"),
        ("hf", create_tensor_editor(lambda x: x.pop("classifier.weight")), "classifier.bias"),
        (
            "timm",
            create_tensor_editor(lambda x: x.update(extra=np.ones(1))),
            "no parameter for the weights extra",
        ),
        (
            "timm",
            create_tensor_editor(lambda x: x.update(cls_token=np.ones(5))),
            "cls_token has shape (5,)",
        ),
        (
            "timm",
            create_tensor_editor(lambda x: x.update({"norm.bias": np.ones(16, "i")})),
            "has dtype int32",
        ),
        ("timm", create_tensor_editor(lambda x: x["norm.bias"].fill(np.nan)), "not finite"),
        ("hf", create_json_editor("config.json", model_type="beit"), "'beit'"),
        ("hf", create_json_editor("config.json", num_hidden_layers=10**9), "limited to"),
        ("hf", create_json_editor("config.json", hidden_size=10**6), "has shape"),
        ("hf", create_json_editor("config.json", id2label={"0": "one"}), "1 class names"),
        (
            "timm",
            create_json_editor("config.json", architecture="vitamin_base_224"),
            "vitamin_base_224",
        ),
        (
            "timm",
            create_json_editor("config.json", model_args={"block_fn": "ResPostBlock"}),
            "block_fn",
        ),
        (
            "timm",
            lambda directory: (directory / "config.json").write_text("{"),
            "not a JSON object",
        ),
        (
            "native",
            create_json_editor("_CHECKPOINT_METADATA", custom_metadata={"vit_jax_format": 2}),
            "newer",
        ),
    ],
)
def test_invalid_source_reports_one_line_and_writes_nothing(
    exported_root, tmp_path, cli_error, to, corrupt, message
):
    corrupt(shutil.copytree(exported_root / to, tmp_path / "source"))
    assert message in cli_error("convert", tmp_path / "source", tmp_path / "new/out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--image-size=100000", "limited to"),
        ("--image-size=4096", "limited to"),
        ("--num-classes=100000000000", "GiB"),
        ("--channels=10000000000", "limited to"),
        ("--patch-size=5", "does not divide"),
        ("--channels=0", "at least 1"),
    ],
)
def test_invalid_size_is_rejected(exported_root, tmp_path, cli_error, flag, message):
    assert message in cli_error("convert", exported_root / "hf", tmp_path / "out", flag)
    assert not list(tmp_path.iterdir())


def test_corrupt_checkpoint_prints_no_traceback(exported_root, tmp_path, launch):
    truncate_largest_file(shutil.copytree(exported_root / "native", tmp_path / "source"))
    _, stderr = launch("convert", tmp_path / "source", tmp_path / "out").communicate()
    [line] = stderr.splitlines()
    assert "Cannot read the checkpoint" in line


def test_existing_destination_is_not_overwritten(exported_root, tmp_path, cli_error):
    (tmp_path / "existing.npz").write_text("existing")
    assert "already exists" in cli_error("convert", exported_root / "hf", tmp_path / "existing.npz")
    assert "already exists" in cli_error(
        "embed", exported_root / "hf", "digits", "--out", tmp_path / "existing.npz"
    )
    assert (tmp_path / "existing.npz").read_text() == "existing"
