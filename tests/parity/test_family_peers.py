"""Parity of non-ViT families and of attention maps with timm and transformers."""

import jax
import numpy as np
import pytest
from builders import (
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_random_pixels,
    create_small_family_model,
    get_numpy_weights,
)
from flax import nnx
from sklearn.datasets import load_sample_images

import vit_jax
from vit_jax import UserError
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.formats.tensors import export_tensors, map_torch_linear, map_torch_norm
from vit_jax.layers.non_local import NonLocal
from vit_jax.models import weights

pytestmark = pytest.mark.peers

SWIN = "microsoft/swin-tiny-patch4-window7-224"


@pytest.fixture(autouse=True)
def _import_reference_libraries():
    global timm, torch, transformers
    import timm
    import torch
    import transformers


def randomize_reference(reference):
    torch.manual_seed(0)
    for name, x in reference.state_dict().items():
        if x.is_floating_point():
            is_scale = x.ndim == 1 and name.endswith(("weight", "running_var"))
            is_kernel = x.ndim > 1 and name.endswith("weight")
            x.normal_(float(is_scale), x[0].numel() ** -0.5 if is_kernel else 0.15)
    return reference.eval()


def to_nchw_tensor(pixels):
    return torch.tensor(np.asarray(pixels)).permute(0, 3, 1, 2)


def assert_logits_close(model, reference, pixels):
    with torch.no_grad():
        expected = reference(to_nchw_tensor(pixels))
    expected = getattr(expected, "logits", expected)
    np.testing.assert_allclose(compute_model_logits(model, pixels), expected, atol=1e-4, rtol=0)


def load_reference_weights(reference, arrays, weight_map):
    tensors = export_tensors(Checkpoint(None, arrays), weight_map)
    reference.load_state_dict({name: torch.tensor(x.copy()) for name, x in tensors.items()})
    return reference.eval()


def get_sample_image_paths():
    return load_sample_images().filenames


def test_attention_maps_and_hidden_states_match_transformers():
    name = "google/vit-base-patch16-224"
    model = vit_jax.load(name)
    reference = transformers.ViTForImageClassification.from_pretrained(
        name, attn_implementation="eager"
    )
    with torch.no_grad():
        pixels = to_nchw_tensor(vit_jax.preprocess(model, get_sample_image_paths()))
        expected = reference(pixels, output_attentions=True, output_hidden_states=True)
    attention_maps = vit_jax.attention(model, get_sample_image_paths(), range(12))
    np.testing.assert_allclose(attention_maps, np.stack(expected.attentions), atol=1e-4, rtol=0)
    tokens = vit_jax.tokens(model, get_sample_image_paths(), 2)
    np.testing.assert_allclose(tokens, expected.hidden_states[3], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "resnet18.a1_in1k"])
def test_pretrained_resnet_logits_match_timm(name):
    model, reference = vit_jax.load(f"timm/{name}"), timm.create_model(name, pretrained=True).eval()
    assert_logits_close(model, reference, vit_jax.preprocess(model, get_sample_image_paths()))


@pytest.mark.parametrize("size", [224, (256, 320)])
def test_pretrained_swin_matches_transformers_with_and_without_window_padding(size):
    model = vit_jax.load(SWIN, image_size=size)
    reference = transformers.SwinForImageClassification.from_pretrained(SWIN)
    assert_logits_close(model, reference, vit_jax.preprocess(model, get_sample_image_paths()))


def test_swin_bias_table_resizing_matches_pytorch_bicubic(real_data):
    name = "stages.1.blocks.0.token_mixer.offsets"
    model = vit_jax.load(SWIN, image_size=384, window=12)
    bias_table = to_nchw_tensor(get_numpy_weights(vit_jax.load(SWIN))[name][None])
    expected = torch.nn.functional.interpolate(bias_table, (23, 23), mode="bicubic")
    np.testing.assert_allclose(
        to_nchw_tensor(get_numpy_weights(model)[name][None]), expected, atol=1e-4
    )
    assert vit_jax.evaluate(model, real_data("imagenet-val-400"), split="train[:24]")["top1"] > 0.7


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet18", {}),
        ("wide_resnet50_2", dict(layers=(1, 2, 1, 1), in_chans=1)),
        ("mixer_s32_224", {}),
        ("gmlp_ti16_224", dict(img_size=(32, 48))),
        ("swin_tiny_patch4_window7_224", dict(embed_dim=24, depths=(2, 2, 2, 2))),
    ],
)
def test_timm_family_checkpoints_round_trip(tmp_path, name, arguments):
    reference = randomize_reference(timm.create_model(name, num_classes=7, **arguments))
    timm.models._hub.save_for_hf(reference, tmp_path, model_args=arguments, safe_serialization=True)
    model = vit_jax.load(tmp_path)
    assert_logits_close(model, reference, create_random_pixels(model))
    vit_jax.convert(model, tmp_path / "back", to="timm")
    exported = timm.create_model(f"local-dir:{tmp_path / 'back'}", pretrained=True).eval()
    assert_logits_close(model, exported, create_random_pixels(model))
    assert_weights_bitwise_equal(model, vit_jax.load(tmp_path / "back"))


def test_timm_export_rejects_swin_with_incompatible_padding(tmp_path):
    with pytest.raises(UserError, match="pads and shifts"):
        vit_jax.convert(create_small_family_model("Swin-T"), tmp_path / "model", to="timm")


@pytest.mark.parametrize(
    ("architecture", "config_arguments"),
    [
        ("Swin", dict(depths=[2, 3], num_heads=[2, 4], embed_dim=16, window_size=3, image_size=40)),
        ("Pvt", dict(image_size=64)),
        ("Cvt", dict(depth=[1, 2, 3], image_size=64)),
    ],
)
def test_hierarchical_models_match_transformers(tmp_path, architecture, config_arguments):
    config = getattr(transformers, f"{architecture}Config")(num_labels=7, **config_arguments)
    reference = randomize_reference(
        getattr(transformers, f"{architecture}ForImageClassification")(config)
    )
    reference.save_pretrained(tmp_path)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": config.image_size})
    processor.save_pretrained(tmp_path)
    model = vit_jax.load(tmp_path)
    assert_logits_close(model, reference, create_random_pixels(model))
    assert model.description.preprocessing.get_resize_size(model.spec.image_size)[0] == int(
        config.image_size / 0.875
    )


def test_batch_norm_statistics_updates_match_pytorch(tmp_path):
    model = create_small_family_model("ResNet-18", units=(1, 1, 1, 1), stem_width=64, image_size=64)
    vit_jax.convert(model, tmp_path / "before", to="timm")
    reference = timm.create_model(f"local-dir:{tmp_path / 'before'}", pretrained=True).train()
    model.train()
    logits = nnx.jit(lambda model, x: model(x))(
        model, pixels := create_random_pixels(model, batch_size=4)
    )
    np.testing.assert_allclose(logits, reference(to_nchw_tensor(pixels)).detach(), atol=1e-4)
    actual, expected = model.trunk.stages[3][0].norm2, reference.layer4[0].bn2
    np.testing.assert_allclose(actual.running_mean[...], expected.running_mean, atol=1e-5)
    np.testing.assert_allclose(actual.running_variance[...], expected.running_var, atol=1e-5)


def test_fnet_block_matches_transformers():
    block = create_small_family_model("FNet-B/16").blocks[0]
    config = transformers.FNetConfig(hidden_size=16, intermediate_size=32)
    weight_map = map_torch_norm("token_norm", "fourier.output.LayerNorm")
    weight_map |= map_torch_norm("channel_norm", "output.LayerNorm")
    weight_map |= map_torch_linear("channel_mixer.up", "intermediate.dense")
    weight_map |= map_torch_linear("channel_mixer.down", "output.dense")
    reference = load_reference_weights(
        transformers.FNetLayer(config), get_numpy_weights(block), weight_map
    )
    x = np.random.default_rng(0).normal(size=(2, 17, 16)).astype("f")
    np.testing.assert_allclose(block(x), reference(torch.tensor(x))[0].detach(), atol=1e-4)


def test_perceiver_cross_attention_matches_transformers():
    cross_attention_block = create_small_family_model("Perceiver").reads[0]
    attention, rng = "attention.self", np.random.default_rng(0)
    weight_map = map_torch_norm("token_norm", f"{attention}.layernorm1")
    weight_map |= map_torch_norm("token_mixer.norm", f"{attention}.layernorm2")
    weight_map |= map_torch_linear("token_mixer.queries", f"{attention}.query")
    weight_map |= map_torch_linear("token_mixer.kv", f"{attention}.key", f"{attention}.value")
    weight_map |= map_torch_linear("token_mixer.out", "attention.output.dense")
    weight_map |= map_torch_norm("channel_norm", "layernorm")
    weight_map |= map_torch_linear("channel_mixer.up", "mlp.dense1")
    weight_map |= map_torch_linear("channel_mixer.down", "mlp.dense2")
    layer = transformers.PerceiverLayer(
        transformers.PerceiverConfig(), True, q_dim=16, kv_dim=13, widening_factor=1
    )
    x, inputs = (rng.normal(size=shape).astype("f") for shape in ((2, 5, 16), (2, 30, 13)))
    expected = load_reference_weights(layer, get_numpy_weights(cross_attention_block), weight_map)(
        torch.tensor(x), inputs=torch.tensor(inputs)
    )
    np.testing.assert_allclose(
        cross_attention_block(x, inputs=inputs), expected[0].detach(), atol=1e-4
    )


def test_non_local_block_matches_timm():
    reference = randomize_reference(timm.layers.NonLocalAttn(16, rd_channels=8))
    tensors = {name: x.numpy().squeeze().T for name, x in reference.state_dict().items()}
    structure, _ = weights.split_model(NonLocal(16, "embedded", rngs=nnx.Rngs(0), dtype="float32"))
    weight_map = (
        map_torch_linear("qk", "t", "p")
        | map_torch_linear("values", "g")
        | map_torch_linear("out", "z")
    )
    arrays = {
        name: np.hstack([tensors[x] for x in mapping.external_names])
        for name, mapping in weight_map.items()
    }
    arrays |= {
        name: tensors[mapping.external_names]
        for name, mapping in map_torch_norm("norm", "norm").items()
    }
    x = np.random.default_rng(0).normal(size=(2, 4, 6, 16)).astype("f")
    actual = jax.jit(lambda arrays: structure(arrays)(x))(arrays)
    np.testing.assert_allclose(
        to_nchw_tensor(actual), reference(to_nchw_tensor(x)).detach(), atol=1e-4
    )
