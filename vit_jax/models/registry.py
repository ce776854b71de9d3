"""The registry that maps model names to built-in and user-defined architectures."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from vit_jax.errors import UserError, format_suggestion
from vit_jax.models import resnet, vit, vit_spec
from vit_jax.models.backbones import (
    attention_resnets,
    axial,
    ceit,
    cvt,
    deepvit,
    deit,
    fnet,
    gmlp,
    hybrid,
    mixer,
    perceiver,
    pvt,
    swin,
    t2t,
)
from vit_jax.models.spec import Spec

BuildFn = Callable[[Any, nnx.Rngs], nnx.Module]


@dataclasses.dataclass(frozen=True)
class Family:
    """Models that have the same spec type and constructor."""

    spec_type: type[Spec]
    build: BuildFn
    find_spec: Callable[[str], Spec | None]  # Returns None for a name outside the family.
    variant_names: list[str]

    @classmethod
    def from_variants(cls, build: BuildFn, variants: Mapping[str, Spec]) -> "Family":
        """Names match case-insensitively, and with "_" for "/" as in Google's file names."""
        specs = {_normalize_name(name): spec for name, spec in variants.items()}
        spec_type = type(next(iter(variants.values())))
        return cls(spec_type, build, lambda name: specs.get(_normalize_name(name)), list(variants))


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", "/")


_FAMILIES = {
    "ViT": Family(
        vit_spec.ViTSpec,
        vit.ViT,
        lambda name: vit_spec.parse_model_name(name) or deit.parse_model_name(name),
        vit_spec.VARIANT_NAMES + deit.VARIANT_NAMES,
    ),
    "AxialViT": Family(
        axial.AxialSpec, axial.build_model, axial.parse_model_name, axial.VARIANT_NAMES
    ),
    "Hybrid": Family(
        hybrid.HybridSpec, hybrid.build_model, hybrid.parse_model_name, hybrid.VARIANT_NAMES
    ),
    "BiT": Family(resnet.ResNetSpec, resnet.ResNet, resnet.parse_model_name, resnet.VARIANT_NAMES),
    "ResNet": Family.from_variants(resnet.ResNet, resnet.VARIANTS),
    "AttentionResNet": Family.from_variants(
        attention_resnets.build_model, attention_resnets.VARIANTS
    ),
    "Mixer": Family.from_variants(mixer.build_model, mixer.VARIANTS),
    "gMLP": Family.from_variants(gmlp.build_model, gmlp.VARIANTS),
    "FNet": Family.from_variants(fnet.build_model, fnet.VARIANTS),
    "Swin": Family.from_variants(swin.build_model, swin.VARIANTS),
    "PVT": Family.from_variants(pvt.build_model, pvt.VARIANTS),
    "CvT": Family.from_variants(cvt.build_model, cvt.VARIANTS),
    "T2T-ViT": Family.from_variants(t2t.build_model, t2t.VARIANTS),
    "CeiT": Family.from_variants(ceit.CeiT, ceit.VARIANTS),
    "DeepViT": Family.from_variants(deepvit.build_model, deepvit.VARIANTS),
    "Perceiver": Family.from_variants(perceiver.Perceiver, perceiver.VARIANTS),
}
_BUILT_IN_FAMILIES = frozenset(_FAMILIES)


def register(name: str, build: BuildFn, spec: Spec | str = "ViT-S/16") -> None:
    """Registers a user-defined model under `name`.

    Args:
      name: The model name in configs. A checkpoint stores this name, and not the code.
      build: `build(spec, rngs)` returns an NNX module that maps `(pixels, key=None)` to
        logits, and stores its last layer in `head`.
      spec: Its default spec, or the name of a model whose spec it reuses.
    """
    if name in _BUILT_IN_FAMILIES or any(
        _FAMILIES[built_in].find_spec(name) for built_in in _BUILT_IN_FAMILIES
    ):
        raise UserError(f"'{name}' is a built-in model. Register yours under another name.")
    default_spec = resolve_model_name(spec)[1] if isinstance(spec, str) else spec
    _FAMILIES[name] = Family(type(default_spec), build, {name: default_spec}.get, [name])


def list_model_names() -> list[str]:
    """Returns the names of the standard variants of every registered family."""
    return [name for family in _FAMILIES.values() for name in family.variant_names]


def is_registered(name: str) -> bool:
    """Returns whether `name` resolves to a registered model."""
    return any(family.find_spec(name) for family in _FAMILIES.values())


def resolve_model_name(name: str) -> tuple[str, Spec]:
    """Resolves a model name, or raises a `UserError` that suggests similar names.

    Args:
      name: The model name, such as "ViT-B/16".

    Returns:
      The family name and the default spec.
    """
    for family_name, family in _FAMILIES.items():
        if spec := family.find_spec(name):
            return family_name, spec
    raise UserError(
        f"There is no model named '{name}'. {format_suggestion(name, list_model_names())}"
    )


def get_family(name: str) -> Family:
    """Returns the family registered as `name`, or raises a `UserError`."""
    if name not in _FAMILIES:
        raise UserError(
            f"These weights are for '{name}', which is not registered. "
            "Import the file that registers it (--import FILE)."
        )
    return _FAMILIES[name]
