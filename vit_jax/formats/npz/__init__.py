"""Google's .npz files: vision_transformer's, AugReg's, big_vision's and BiT's."""

from pathlib import Path

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import (
    Checkpoint,
    deserialize_description,
    serialize_description,
)
from vit_jax.checkpoints.resizing import materialize_positions
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.formats import hub
from vit_jax.formats.npz import layouts
from vit_jax.formats.npz.archive import open_archive, write_archive
from vit_jax.formats.tensors import WeightMap, WeightMapping, export_tensors, import_tensors
from vit_jax.formats.weight_maps import mixer, vit
from vit_jax.formats.weight_maps.resnet import get_big_transfer_map, map_google_trunk
from vit_jax.models import registry, resnet
from vit_jax.models.description import Description
from vit_jax.models.vit_spec import ViTSpec

# The numerical settings of Google's code, which cannot be inferred from the tensors.
_VIT_NUMERICS = {"gelu": "tanh", "norm_epsilon": 1e-6}
_V1_NUMERICS = {
    "standardisation": "deviation",
    "standardisation_epsilon": 1e-5,
    "group_norm_epsilon": 1e-6,
}


def read_checkpoint(file: Path, with_weights: bool = True) -> Checkpoint:
    """Reads an .npz file. The architecture is inferred if the file has no vit-jax metadata.

    Args:
      file: The .npz file.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The checkpoint.
    """
    with open_archive(file) as (stored_tensors, metadata):
        if metadata:
            description, tensors = deserialize_description(metadata, file), stored_tensors
            if _has_map_head(description):
                tensors = layouts.normalize_layout(stored_tensors)[0]
        else:
            tensors, may_be_sincos = layouts.normalize_layout(stored_tensors)
            family, values = layouts.infer_spec(tensors, may_be_sincos)
            spec = fields.parse_dataclass(registry.get_family(family).spec_type, values)
            class_names = hub.load_imagenet_names() if spec.num_classes == 1000 else ()
            description = Description(family, spec, class_names=class_names)
        is_big_transfer = layouts.BIG_TRANSFER_STEM in tensors.shapes
        return import_tensors(
            tensors, description, _get_weight_map(description, is_big_transfer), with_weights
        )


def write_checkpoint(checkpoint: Checkpoint, file: Path) -> list[str]:
    """Writes an .npz file in the layout of the published files.

    Args:
      checkpoint: The checkpoint to write.
      file: The file to create.

    Returns:
      Notes on the settings that other readers need.
    """
    checkpoint, notes = materialize_positions(checkpoint)
    description, spec = checkpoint.description, checkpoint.description.spec
    is_v2 = getattr(spec, "preactivation", False)
    if description.family not in ("ViT", "Hybrid", "BiT", "Mixer"):
        raise UserError(f"Google's .npz layout does not support a {description.family}.")
    if isinstance(spec, resnet.ResNetSpec) and not spec.is_bit:
        raise UserError("Google's .npz layout supports only BiT's bottlenecks. Try onnx.")
    if isinstance(spec, ViTSpec) and (is_v2 or not spec.qkv_bias):
        raise UserError("Google's ViT has q, k and v biases, and a hybrid's stem is a v1 ResNet.")
    if isinstance(spec, ViTSpec) and not _has_map_head(description):
        spec.reject_extended_options("Writing .npz")
    if getattr(spec, "distillation", "none") != "none":
        raise UserError("Google's ViT has no distillation token. Try timm, hf or onnx.")
    tensors = export_tensors(checkpoint, _get_weight_map(description, is_v2))
    if _has_map_head(description):
        tensors = {layouts.get_big_vision_name(name): array for name, array in tensors.items()}
    write_archive(file, tensors, serialize_description(description))

    google_numerics = _VIT_NUMERICS | (resnet.BIT_V2_OPTIONS if is_v2 else _V1_NUMERICS)
    settings = [
        f"{name}={getattr(spec, name)} (Google's code has {value})"
        for name, value in google_numerics.items()
        if getattr(spec, name, value) != value
    ]
    if isinstance(spec, ViTSpec) and spec.grid[0] != spec.grid[1]:
        settings.append("a grid of {}x{} patches".format(*spec.grid))
    if description.preprocessing != Preprocessing():
        settings.append(f"images {description.preprocessing}")
    if settings:
        notes.append(
            f"vit-jax reads these from the file; other readers must set: {'; '.join(settings)}."
        )
    return notes


def _has_map_head(description: Description) -> bool:
    """Returns whether the model is big_vision's ViT with attention pooling."""
    spec = description.spec
    return (
        isinstance(spec, ViTSpec)
        and (description.family, spec.extended_options) == ("ViT", ["pool=map"])
        and spec.pool_heads in (None, spec.heads)
        and spec.pool_mlp_width in (None, spec.mlp_width)
    )


def _get_weight_map(description: Description, is_big_transfer: bool) -> WeightMap:
    spec = description.spec
    if isinstance(spec, ViTSpec):
        return (mixer if description.family == "Mixer" else vit).get_google_map(spec)
    assert isinstance(spec, resnet.ResNetSpec)
    if is_big_transfer:
        return get_big_transfer_map(spec)
    head = {f"head.{part}": WeightMapping(f"head/{part}") for part in ("kernel", "bias")}
    return {**map_google_trunk(spec, "trunk"), **head}
