"""Groups parameters by name: trainable, decayed, head, hidden matrices and layer depth.

A backbone may be nested, as in `backbone.blocks.0`, and a model may have several.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable

from vit_jax.data.sources.listing import get_natural_sort_key
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.models import lora
from vit_jax.models.weights import is_statistic
from vit_jax.training.config import OptimizerConfig

_HEADS = ("head", "distillation_head", "task_head")
_FINAL_LAYERS = ("norm", "trunk.norm", "attention_pool", "layer_attention", "layer_places")
# Blocks inside a patch embedding or a task's head belong to that module.
_BLOCK = re.compile(
    r"(?P<backbone>(?:(?!patches\.|task_head\.)\w+\.)*?)"
    r"(?:(?:stages\.\d+\.)?blocks\.\d+|trunk\.stages\.\d+\.\d+)"
)


def match_patterns(patterns: Iterable[str], names: Collection[str], field: str) -> set[str]:
    """Returns the `names` that any glob pattern matches, as a parameter or as its module."""
    matched = set()
    for pattern in patterns:
        if not (matches := [name for name in names if _is_in_modules(name, [pattern])]):
            modules = {_find_block(name) or name.partition(".")[0] for name in names}
            choices = format_truncated_list(sorted(modules, key=get_natural_sort_key), 20)
            raise UserError(f"{field} has '{pattern}', which names none of {choices}.")
        matched.update(matches)
    return matched


def list_trainable(config: OptimizerConfig, names: Collection[str]) -> list[str]:
    if config.lora_rank:
        return [
            x for x in names if lora.is_adapter_matrix(x) or (is_in_head(x) and not is_statistic(x))
        ]
    frozen = match_patterns(config.frozen, names, "frozen") | set(filter(is_statistic, names))
    trainable = [x for x in names if x not in frozen and (is_in_head(x) or not config.linear_probe)]
    if not trainable:
        raise UserError(f"frozen={','.join(config.frozen)} leaves no weight to train.")
    return trainable


def is_in_head(name: str) -> bool:
    return _is_in_modules(name, _HEADS)


def is_hidden_matrix(name: str) -> bool:
    return lora.get_base_name(name).endswith(".kernel") and _find_block(name) is not None


def get_layer_depths(names: Collection[str]) -> dict[str, int]:
    """Returns each parameter's exponent of `layer_decay`.

    It is 0 for the head and for layers outside every backbone, 1 for a backbone's last block and
    final norm, and increases towards its patch embedding.
    """
    prefixes = {match["backbone"] for match in map(_BLOCK.match, names) if match} or {""}
    depths = dict.fromkeys(names, 0)
    for prefix in sorted(prefixes, key=len):  # An inner backbone overrides the one around it.
        inner_names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        depths |= {prefix + name: x for name, x in _get_backbone_depths(inner_names).items()}
    return depths


def _get_backbone_depths(names: list[str]) -> dict[str, int]:
    matches = map(_BLOCK.match, names)
    blocks = {match[0] for match in matches if match and not match["backbone"]}
    block_depths: dict[str | None, int] = {
        block: depth
        for depth, block in enumerate(sorted(blocks, key=get_natural_sort_key, reverse=True), 1)
    }

    def get_depth(name: str) -> int:
        if _is_in_modules(name, (*_HEADS, "pre_logits")):
            return 0
        if _is_in_modules(name, _FINAL_LAYERS):
            return 1
        # A later stage's patch embedding has the depth of its first block.
        first_block = re.sub(r"^(stages\.[1-9]).*", r"\1.blocks.0", name)
        return block_depths.get(_find_block(name) or _find_block(first_block), len(blocks) + 1)

    return {name: get_depth(name) for name in names}


def _find_block(name: str) -> str | None:
    return match[0] if (match := _BLOCK.match(name)) else None


def _is_in_modules(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, x + suffix) for x in patterns for suffix in ("", ".*"))
