"""Parity of the MAE task with transformers' ViTMAEForPreTraining."""

import jax
import numpy as np
import pytest

from vit_jax.models.description import Description
from vit_jax.tasks.mae import Mae, MaeOptions, compute_example_losses, reconstruct_patches

pytestmark = pytest.mark.peers


def convert_weights(tensors, config):
    """Returns the native weights of the encoder and the decoder."""
    projection = "vit.embeddings.patch_embeddings.projection"
    arrays = {
        "patches.projection.kernel": tensors[f"{projection}.weight"]
        .T.swapaxes(0, 1)
        .reshape(-1, config.hidden_size),
        "patches.projection.bias": tensors[f"{projection}.bias"],
        "class_token": tensors["vit.embeddings.cls_token"].ravel(),
        "positions": tensors["vit.embeddings.position_embeddings"][0],
        "task_head.mask_token": tensors["decoder.mask_token"].ravel(),
    }
    layers = {
        "norm": ["vit.layernorm"],
        "task_head.projection": ["decoder.decoder_embed"],
        "task_head.norm": ["decoder.decoder_norm"],
        "task_head.output": ["decoder.decoder_pred"],
    }
    block_layers = {
        "token_norm": ["layernorm_before"],
        "token_mixer.qkv": [f"attention.{x}_proj" for x in "qkv"],
        "token_mixer.out": ["attention.o_proj"],
        "channel_norm": ["layernorm_after"],
        "channel_mixer.up": ["mlp.fc1"],
        "channel_mixer.down": ["mlp.fc2"],
    }
    for native, external, depth in (
        ("blocks", "vit.layers", config.num_hidden_layers),
        ("task_head.blocks", "decoder.decoder_layers", config.decoder_num_hidden_layers),
    ):
        for index in range(depth):
            for name, sources in block_layers.items():
                layers[f"{native}.{index}.{name}"] = [f"{external}.{index}.{x}" for x in sources]
    for name, sources in layers.items():
        weight, bias = (
            np.concatenate([tensors[f"{x}.{kind}"] for x in sources]) for kind in ("weight", "bias")
        )
        arrays[f"{name}.{'scale' if weight.ndim == 1 else 'kernel'}"] = weight.T
        arrays[f"{name}.bias"] = bias
    return arrays


def assert_matches_reference(reference):
    import torch

    config = reference.config
    tensors = {name: x.numpy() for name, x in reference.state_dict().items()}
    arrays = jax.device_put(convert_weights(tensors, config))
    description = Description.from_name(
        f"ViT-B/{config.patch_size}",
        depth=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        image_size=config.image_size,
        norm_epsilon=config.layer_norm_eps,
        gelu="exact",
        num_classes=0,
    )
    decoder_sizes = (
        config.decoder_num_hidden_layers,
        config.decoder_hidden_size,
        config.decoder_num_attention_heads,
    )
    rng, patch_count = np.random.default_rng(0), description.spec.token_count - 1
    pixels = rng.normal(size=(2, *description.spec.input_shape)).astype("f")
    noise = rng.random((2, patch_count), "f")
    visible = noise.argsort()[:, : patch_count // 4]
    for normalize_targets in (False, True):
        config.norm_pix_loss = normalize_targets
        expected = reference(torch.tensor(pixels).permute(0, 3, 1, 2), noise=torch.tensor(noise))
        options = MaeOptions(0.75, normalize_targets, *decoder_sizes)
        model = Mae(description, options=options).bind_weights(arrays)
        losses = jax.jit(compute_example_losses, static_argnums=3)(model, pixels, visible, options)
        assert float(losses.mean()) == pytest.approx(expected.loss.item(), abs=1e-4)
    reconstruction = jax.jit(reconstruct_patches)(model, pixels, visible)
    np.testing.assert_allclose(reconstruction, expected.logits.numpy(), atol=1e-4, rtol=0)


def test_the_loss_and_the_reconstruction_match_transformers():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTMAEConfig(
        image_size=16,
        patch_size=4,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        decoder_hidden_size=24,
        decoder_intermediate_size=96,
        decoder_num_hidden_layers=2,
        decoder_num_attention_heads=3,
        layer_norm_eps=1e-6,
    )
    reference = transformers.ViTMAEForPreTraining(config).eval().requires_grad_(False)
    for name, parameter in reference.named_parameters():
        parameter.normal_(float("norm.weight" in name), 0.3)
    # The decoder's position table is a constant, which transformers computes here.
    reference.decoder.initialize_weights(16)
    reference.decoder.mask_token.normal_(0, 0.3)
    assert_matches_reference(reference)


@pytest.mark.slow
def test_published_weights_give_the_loss_and_the_reconstruction_of_transformers():
    import transformers

    reference = transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base")
    assert_matches_reference(reference.eval().requires_grad_(False))
