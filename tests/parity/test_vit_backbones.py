"""Later ViTs match timm and transformers, both as loaded and as written back."""

import importlib

import jax
import numpy as np
import pytest
from builders import compute_model_logits, create_random_model, create_random_pixels

import vit_jax
from vit_jax import UserError

pytestmark = pytest.mark.peers
DINOV2, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
TINY_CONFIG = dict(
    hidden_size=24, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4
)
TRANSFORMERS_MODELS = {
    "dinov2": ("Dinov2Model", {}),
    "dinov2-swiglu": ("Dinov2Model", {"use_swiglu_ffn": True}),
    "dinov2-registers": ("Dinov2WithRegistersModel", {}),
    "dinov3": ("DINOv3ViTModel", {"intermediate_size": 40, "num_register_tokens": 4}),
    "dinov3-swiglu": (
        "DINOv3ViTModel",
        {"intermediate_size": 40, "use_gated_mlp": True, "hidden_act": "silu"},
    ),
    "siglip": ("SiglipVisionModel", {"intermediate_size": 40}),
    "clip": ("CLIPVisionModel", {"intermediate_size": 40}),
}


@pytest.fixture(scope="module", autouse=True)
def _import_reference_libraries():
    """Imports lazily, because the other tests run without PyTorch."""
    global timm, torch, transformers, timm_coverage
    timm, torch, transformers, timm_coverage = map(
        importlib.import_module, ("timm", "torch", "transformers", "benchmarks.timm_coverage")
    )
    torch.manual_seed(0)


def run_reference(model, pixels, **options):
    with torch.no_grad():
        return model.eval()(torch.tensor(pixels).permute(0, 3, 1, 2), **options)


def assert_features_match(model, expected, pixels):
    actual = jax.jit(lambda model, x: model.features(x))(model, pixels)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_matches_transformers(model, reference, **options):
    pixels = create_random_pixels(model)
    assert_features_match(model, run_reference(reference, pixels, **options).pooler_output, pixels)


def assert_logits_match(model, reference):
    pixels = create_random_pixels(model)
    expected = run_reference(reference, pixels).logits
    np.testing.assert_allclose(compute_model_logits(model, pixels), expected, atol=1e-4, rtol=0)


def write_transformers_classifier(model, directory):
    vit_jax.convert(model, directory, to="hf")
    written, keys = transformers.AutoModelForImageClassification.from_pretrained(
        directory, output_loading_info=True
    )
    assert not keys["missing_keys"]
    assert not keys["unexpected_keys"]
    return written


def save_random_transformers_model(kind, directory):
    class_name, options = TRANSFORMERS_MODELS[kind]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**TINY_CONFIG | options)
    return save_with_random_weights(model_class(config), directory)


def save_with_random_weights(reference, directory):
    for name, parameter in reference.named_parameters():
        is_kernel = parameter.ndim > 1 and name.endswith("weight")
        std = parameter[0].numel() ** -0.5 if is_kernel else 0.3
        parameter.data.normal_(float("norm" in name and "weight" in name), std)
    reference.save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(directory)
    return reference


@pytest.mark.parametrize(
    "name",
    [
        "deit3_small_patch16_224.fb_in1k",
        "flexivit_small.1200ep_in1k",
        "vit_small_patch14_reg4_dinov2.lvd142m",
        "vit_giant_patch14_dinov2.lvd142m",
        "vit_small_plus_patch16_dinov3.lvd1689m",
        "vit_base_patch32_clip_quickgelu_224.openai",
        "vit_base_patch16_siglip_224.webli",
        "vit_base_patch16_rope_224.naver_in1k",
        "vit_pe_core_base_patch16_224.fb",
        "eva02_tiny_patch14_336.mim_in22k_ft_in1k",
        "eva02_base_patch14_224.mim_in22k",
        "aimv2_large_patch14_224.apple_pt",
    ],
)
def test_timm_model_loads_and_is_written_back(tmp_path, name):
    reference = timm_coverage.save_random_model(name, tmp_path / "source")
    model = vit_jax.load(tmp_path / "source")
    assert timm_coverage.compute_difference(model, reference) < 1e-4
    vit_jax.convert(model, tmp_path / "out", to="timm")
    written = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert timm_coverage.compute_difference(model, written) < 1e-4


@pytest.mark.parametrize("kind", TRANSFORMERS_MODELS)
def test_transformers_model_loads_and_is_written_back(tmp_path, kind):
    reference = save_random_transformers_model(kind, tmp_path / "source")
    model = vit_jax.load(tmp_path / "source")
    assert_matches_transformers(model, reference)
    vit_jax.convert(model, tmp_path / "out", to="hf")
    written, keys = transformers.AutoModel.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(written) is type(reference)
    assert not keys["missing_keys"]
    assert not keys["unexpected_keys"]
    assert_matches_transformers(model, written)


@pytest.mark.parametrize("kind", ["dinov2", "dinov2-registers", "dinov3", "siglip", "clip"])
def test_another_image_size_matches_transformers(tmp_path, kind):
    reference = save_random_transformers_model(kind, tmp_path)
    options = {} if kind.startswith("dino") else {"interpolate_pos_encoding": True}
    assert_matches_transformers(vit_jax.load(tmp_path, image_size=(12, 28)), reference, **options)


def test_map_head_npz_matches_timm(tmp_path):
    sizes = dict(depth=2, width=16, mlp_width=64, heads=2, image_size=16, num_classes=0)
    source = create_random_model(pool="map", **sizes)
    vit_jax.convert(source, tmp_path / "siglip.npz")
    with np.load(tmp_path / "siglip.npz") as arrays:  # A published file has no vit-jax metadata.
        np.savez(tmp_path / "bare.npz", **{x: arrays[x] for x in arrays if "params/" in x})
    arguments = dict(depth=2, embed_dim=16, num_heads=2, img_size=16, patch_size=4, num_classes=0)
    reference = timm.create_model("vit_base_patch16_siglip_224", act_layer="gelu_tanh", **arguments)
    reference.load_pretrained(str(tmp_path / "siglip.npz"))
    pixels = create_random_pixels(source)
    for model in (source, vit_jax.load(tmp_path / "bare.npz")):
        assert_features_match(model, run_reference(reference, pixels), pixels)


@pytest.mark.parametrize(("unit", "widths"), [("basic", [8, 16]), ("bottleneck", [32, 64])])
def test_transformers_resnet_loads_and_is_written_back(tmp_path, unit, widths):
    sizes = dict(embedding_size=8, hidden_sizes=widths, depths=[2, 1], layer_type=unit)
    reference = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    for tensor in reference.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.2, 0.8)
    reference.save_pretrained(tmp_path)
    model = vit_jax.load(tmp_path, image_size=32)
    assert_logits_match(model, reference)
    assert_logits_match(model, write_transformers_classifier(model, tmp_path / "out"))


@pytest.mark.parametrize("kind", ["dinov2", "dinov2-registers", "siglip", "clip"])
def test_transformers_classifier_on_a_backbone_matches(tmp_path, kind):
    class_name, options = TRANSFORMERS_MODELS[kind]
    family = class_name.removesuffix("Model").removesuffix("Vision")
    model_class = getattr(transformers, f"{family}ForImageClassification")
    options = {"vision_config": TINY_CONFIG | options} if options else TINY_CONFIG
    config = model_class.config_class(**options, id2label=dict(enumerate("abc")))
    reference = save_with_random_weights(model_class(config), tmp_path)
    model = vit_jax.load(tmp_path)
    assert model.description.class_names == ("a", "b", "c")
    assert_logits_match(model, reference)


@pytest.mark.parametrize(("pool", "registers"), [("token", 0), ("token", 2), ("token+mean", 0)])
def test_dinov2_classifier_is_written_to_transformers(tmp_path, pool, registers):
    sizes = dict(depth=2, width=16, mlp_width=64, heads=2, image_size=16)
    model = create_random_model(pool=pool, registers=registers, layer_scale=1.0, **sizes)
    assert_logits_match(model, write_transformers_classifier(model, tmp_path / "out"))


def test_a_classifier_that_transformers_lacks_is_rejected_by_name(tmp_path):
    with pytest.raises(UserError, match="no classifier with pool=map"):
        vit_jax.convert(create_random_model(pool="map"), tmp_path / "out", to="hf")


@pytest.mark.slow
@pytest.mark.parametrize("image_size", [None, (112, 196)])
def test_published_dinov2_matches_transformers(image_size):
    model = vit_jax.load(DINOV2, image_size=image_size)
    assert model.spec.image_size == (image_size or (224, 224))
    assert_matches_transformers(model, transformers.AutoModel.from_pretrained(DINOV2))


@pytest.mark.slow
def test_published_dinov2_has_the_knn_accuracy_of_transformers(real_data):
    model = vit_jax.load(DINOV2, image_size=112)
    [scores] = vit_jax.fewshot(model, real_data("flowers-1000"), knn=20)
    assert scores["count"] == 400
    assert round(400 * scores["top1"]) == pytest.approx(377, abs=2)


@pytest.mark.slow
def test_published_siglip_image_tower_matches_transformers():
    reference = transformers.SiglipVisionModel.from_pretrained(SIGLIP)
    assert_matches_transformers(vit_jax.load(SIGLIP), reference)


@pytest.mark.slow
def test_published_mae_encoder_matches_transformers():
    reference = transformers.ViTMAEModel.from_pretrained("facebook/vit-mae-base", mask_ratio=0.0)
    model = vit_jax.load("facebook/vit-mae-base")
    pixels = create_random_pixels(model)
    assert_features_match(model, run_reference(reference, pixels).last_hidden_state[:, 0], pixels)
