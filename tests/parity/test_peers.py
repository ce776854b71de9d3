"""Parity with timm, transformers and ONNX Runtime."""

import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import (
    GOLDEN_DIRECTORY,
    TIMM_TINY,
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_random_model,
    create_random_pixels,
    create_small_model,
    get_numpy_weights,
)
from PIL import Image
from sklearn.datasets import load_sample_images

import vit_jax
from vit_jax.checkpoints.resizing import resize_patches
from vit_jax.formats.export import onnx
from vit_jax.formats.weight_maps import vit
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_task
from vit_jax.training.parameter_groups import get_layer_depths

pytestmark = pytest.mark.peers
VIT_BASE = "google/vit-base-patch16-224"


@pytest.fixture(scope="module", autouse=True)
def _import_reference_libraries():
    """Imports lazily, because the other tests run without PyTorch."""
    global timm, torch, transformers
    timm, torch, transformers = map(importlib.import_module, ("timm", "torch", "transformers"))
    torch.manual_seed(0)


def run_reference(model, pixels, **options):
    with torch.no_grad():
        output = model.eval()(torch.tensor(pixels).permute(0, 3, 1, 2), **options)
    return getattr(output, "logits", output).numpy()


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def randomize_reference(model):
    for name, parameter in model.named_parameters():
        stddev = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.data.normal_(float("norm" in name and "weight" in name), stddev)
    return model


def create_timm_transform(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def load_test_images():
    landscape = [Image.fromarray(image) for image in load_sample_images().images]
    return [*landscape, landscape[0].crop((0, 0, 301, 427))]


@pytest.mark.parametrize("size", [224, (160, 288)])
def test_pretrained_checkpoint_matches_transformers(size):
    model, reference = (
        vit_jax.load(VIT_BASE, image_size=size),
        transformers.pipeline(model=VIT_BASE),
    )
    pixels = vit_jax.preprocess(model, load_test_images())
    expected = run_reference(reference.model, pixels, interpolate_pos_encoding=True)
    assert_close(compute_model_logits(model, pixels), expected)
    assert model.description.class_names == tuple(reference.model.config.id2label.values())
    embeddings = reference.model.vit.embeddings
    positions = embeddings.interpolate_pos_encoding(
        torch.zeros(1, *model.positions.shape), *pixels.shape[1:3]
    )
    assert_close(get_numpy_weights(model)["positions"], positions[0].detach(), 1e-5)
    if size == 224:  # torchvision's resize is within one 8-bit level of Pillow's.
        processed = reference.image_processor(load_test_images(), return_tensors="pt").pixel_values
        assert_close(pixels, processed.permute(0, 2, 3, 1), 1.01 / 127.5)


@pytest.mark.parametrize("size", [224, 160, (384, 256)])
def test_pretrained_checkpoint_matches_timm(size):
    model = vit_jax.load(TIMM_TINY, image_size=size)
    reference = timm.create_model(f"hf-hub:{TIMM_TINY}", pretrained=True, img_size=size)
    pixels = vit_jax.preprocess(model, load_test_images())
    assert_close(compute_model_logits(model, pixels), run_reference(reference, pixels))
    assert_close(get_numpy_weights(model)["positions"], reference.pos_embed[0].detach(), 1e-5)
    if size == 224:
        processed = torch.stack(
            [create_timm_transform(reference)(image) for image in load_test_images()]
        )
        assert_close(pixels, processed.permute(0, 2, 3, 1), 1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnetv2_50x1_bit", {}),
        ("vit_tiny_r_s16_p8_224", dict(depth=2)),
        ("vit_small_r26_s32_224", dict(depth=2)),
        ("vit_base_r50_s16_224", dict(depth=1, img_size=96)),
        ("deit_tiny_distilled_patch16_224", dict(depth=3, img_size=(32, 48))),
        ("deit_small_patch16_224", dict(depth=11, img_size=(32, 48), in_chans=1, qkv_bias=False)),
        (
            "vit_tiny_patch16_224",
            dict(depth=2, class_token=False, global_pool="avg", fc_norm=False),
        ),
    ],
)
def test_timm_checkpoints_round_trip(tmp_path, name, arguments):
    reference = randomize_reference(timm.create_model(name, num_classes=7, **arguments))
    timm.models.save_for_hf(reference, tmp_path / "in", safe_serialization=True)
    model = vit_jax.load(tmp_path / "in")
    pixels = create_random_pixels(model)
    assert_close(compute_model_logits(model, pixels), run_reference(reference, pixels))
    vit_jax.convert(tmp_path / "in", tmp_path / "out", to="timm")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert_close(run_reference(exported, pixels), run_reference(reference, pixels), 1e-6)


def test_sharded_bfloat16_checkpoint_matches_transformers(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, image_size=(32, 48))
    config = transformers.ViTConfig(**sizes, hidden_act="gelu_new", qkv_bias=False)
    reference = randomize_reference(transformers.ViTForImageClassification(config)).bfloat16()
    reference.save_pretrained(tmp_path, max_shard_size="50KB")
    model = vit_jax.load(tmp_path)
    assert_close(
        compute_model_logits(model, create_random_pixels(model)),
        run_reference(reference.float(), create_random_pixels(model)),
    )


@pytest.mark.parametrize("kind", ["vit", "wide", "sincos"])
def test_exported_models_match_in_timm_and_transformers(tmp_path, kind):
    model = create_small_model(kind)
    expected = compute_model_logits(model, pixels := create_random_pixels(model))
    vit_jax.convert(model, tmp_path / "timm", to="timm")
    timm_model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    assert_close(run_reference(timm_model, pixels), expected)
    if kind != "wide":
        vit_jax.convert(model, tmp_path / "hf", to="hf")
        pipeline = transformers.pipeline("image-classification", tmp_path / "hf")
        assert_close(run_reference(pipeline.model, pixels), expected)
        # transformers rounds odd crop margins differently, so these sizes have even margins.
        images = [load_test_images()[0].crop(box) for box in ((0, 0, 600, 400), (0, 0, 300, 420))]
        processed = pipeline.image_processor(images, return_tensors="pt").pixel_values
        for reference_pixels in (
            processed,
            torch.stack([create_timm_transform(timm_model)(x) for x in images]),
        ):
            assert (
                abs(
                    vit_jax.preprocess(model, images) - reference_pixels.permute(0, 2, 3, 1).numpy()
                ).mean()
                < 0.01
            )


def test_vit_base_at_384_px_matches_in_transformers_timm_and_onnx(tmp_path):
    model = vit_jax.load(VIT_BASE, image_size=384)
    pixels = vit_jax.preprocess(model, load_test_images())
    expected = compute_model_logits(model, pixels)
    for to in ("hf", "timm", "onnx"):
        vit_jax.convert(VIT_BASE, tmp_path / to, to=to, image_size=384)
    transformers_model = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "hf"
    )
    timm_model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    assert_close(run_reference(transformers_model, pixels), expected)
    assert_close(run_reference(timm_model, pixels), expected, 1e-3)
    assert_close(onnx.run_model(tmp_path / "onnx", pixels), expected, 1e-3)
    for to in ("hf", "timm"):
        assert_weights_bitwise_equal(vit_jax.load(tmp_path / to), model)


@pytest.mark.parametrize(
    ("name", "architecture", "arguments"),
    [
        ("ViT-Ti/16", "vit_tiny_patch16_224", dict(act_layer="gelu_tanh")),
        ("BiT-R50x1", "resnetv2_50x1_bit", {}),
    ],
)
def test_exported_npz_loads_in_timm(tmp_path, name, architecture, arguments):
    model = create_random_model(name, num_classes=10)
    vit_jax.convert(model, tmp_path / "a.npz")
    reference = timm.create_model(architecture, num_classes=10, **arguments)
    reference.load_pretrained(str(tmp_path / "a.npz"))
    for module in reference.modules():
        if isinstance(module, timm.layers.StdConv2d):
            module.eps = 1e-10
    assert_close(
        compute_model_logits(model, create_random_pixels(model)),
        run_reference(reference, create_random_pixels(model)),
    )


@pytest.mark.parametrize("patch", [4, 12, 32])
def test_patch_resizing_matches_timm_flexivit(patch):
    kernel = np.load(GOLDEN_DIRECTORY / "vit.npz")["embedding/kernel"]
    expected = timm.layers.resample_patch_embed(
        torch.tensor(kernel).permute(3, 2, 0, 1), [patch, patch], "bilinear", antialias=False
    )
    actual = resize_patches(kernel.reshape(-1, 16), 8, patch)
    assert_close(actual, expected.permute(2, 3, 1, 0).reshape(-1, 16), 1e-5)


def test_documented_export_snippets_predict_the_same_class_as_the_cli(
    real_data, tmp_path, cli, capsys, monkeypatch
):
    data = real_data("flowers-150")
    monkeypatch.chdir(tmp_path)
    fields = {"dataset": data, "pp.crop": 128, "batch": 16}
    vit_jax.train(vit_jax.read_config("finetune", fields), "runs/flowers")
    page = (Path(__file__).parents[2] / "docs/exporting.md").read_text()
    for command in re.findall(r"^vit-jax (convert runs/flowers.*)$", page, re.MULTILINE):
        cli(*command.split())
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(snippets) == 4
    for class_directory in sorted(x for x in data.iterdir() if x.is_dir()):
        Path("photo.jpg").write_bytes(min(class_directory.iterdir()).read_bytes())
        expected = cli("predict", "runs/flowers", "photo.jpg", "--top-k=1").split()[-1]
        scope = {}
        for snippet in snippets:
            exec(snippet, scope)
            assert capsys.readouterr().out.strip() == expected


@pytest.mark.parametrize(
    "kind", ["DeiTForImageClassificationWithTeacher", "DeiTForImageClassification"]
)
def test_transformers_deit_checkpoints_round_trip(tmp_path, kind):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=3)
    reference = randomize_reference(
        getattr(transformers, kind)(transformers.DeiTConfig(num_labels=7, **sizes))
    )
    reference.save_pretrained(tmp_path / "in")
    (processor := transformers.DeiTImageProcessor()).save_pretrained(tmp_path / "in")
    model = vit_jax.load(tmp_path / "in")
    pixels = vit_jax.preprocess(model, load_test_images())
    processed = processor(load_test_images(), return_tensors="pt").pixel_values
    assert np.abs(pixels - processed.permute(0, 2, 3, 1).numpy()).mean() < 0.5 / 127.5
    assert_close(compute_model_logits(model, pixels), run_reference(reference, pixels))
    resized_model = vit_jax.load(tmp_path / "in", image_size=(160, 256))
    expected = run_reference(
        reference, create_random_pixels(resized_model), interpolate_pos_encoding=True
    )
    assert_close(compute_model_logits(resized_model, create_random_pixels(resized_model)), expected)

    vit_jax.convert(model, tmp_path / "out", to="hf")
    exported = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert type(exported) is type(reference)
    assert_close(run_reference(exported, pixels), run_reference(reference, pixels), 1e-6)


@pytest.mark.parametrize(("kind", "weight", "temperature"), [("hard", 0.5, 1), ("soft", 0.1, 3)])
def test_distillation_losses_match_timm(tmp_path, kind, weight, temperature):
    from timm.task import TokenDistillationTask

    arguments = dict(num_classes=7, depth=2, img_size=32)
    names = {"student": "deit_tiny_distilled_patch16_224", "teacher": "vit_tiny_patch16_224"}
    references = {
        role: randomize_reference(timm.create_model(name, **arguments))
        for role, name in names.items()
    }
    for role, model in references.items():  # Their normalization means differ.
        timm.models.save_for_hf(
            model, tmp_path / role, model_args=arguments, safe_serialization=True
        )
    student, rng = vit_jax.load(tmp_path / "student"), np.random.default_rng(0)
    batch = {"image": rng.integers(256, size=(9, 32, 32, 3), dtype="u1"), "label": np.arange(9) % 7}

    distillation_fields = dict(
        teacher=tmp_path / "teacher", kind=kind, weight=weight, temperature=temperature
    )
    config = parse_config(
        {"distill": distillation_fields, "label_smoothing": 0.1, "dtype": "float32"}
    )
    task = create_task(config, student.description)
    loss, metrics = task.loss(student, batch, jax.random.key(0), **task.constants())

    reference_task = TokenDistillationTask(
        references["student"],
        references["teacher"],
        torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        distill_type=kind,
        task_loss_weight=1 - weight,
        temperature=temperature,
    )
    pixels = torch.tensor(student.description.preprocessing.normalize(batch["image"]))
    expected = reference_task(pixels.permute(0, 3, 1, 2), torch.tensor(batch["label"]))
    assert_close(loss, expected["loss"].item())
    assert_close(metrics["teacher_loss"], expected["distill_loss"].item())


def test_layer_wise_lr_decay_matches_timm():
    from timm.optim import param_groups_layer_decay

    reference = timm.create_model("vit_tiny_patch16_224", depth=11)
    groups = param_groups_layer_decay(reference, layer_decay=0.7)
    lr_multipliers = {id(x): group["lr_scale"] for group in groups for x in group["params"]}
    expected = {name: lr_multipliers[id(x)] for name, x in reference.named_parameters()}
    model = create_random_model("ViT-Ti/16", depth=11)
    weight_map = vit.get_timm_map(model.spec)
    for name, depth in get_layer_depths(get_numpy_weights(model)).items():
        assert 0.7**depth == pytest.approx(
            expected[np.ravel(weight_map[name].external_names)[0]]
        ), name
