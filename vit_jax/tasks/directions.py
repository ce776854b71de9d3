"""Whether higher or lower values of a metric are better."""

from collections.abc import Mapping

_BUILT_IN_ACCURACIES = frozenset({"top1", "top5", "balanced", "map", "colour_top1"})


def find_direction(metric: str, declared: Mapping[str, bool]) -> bool | None:
    """Looks up the direction of a metric.

    Args:
      metric: A name with an optional split and target, as in "mae", "val/mae" or "val/mae/age".
      declared: The task's `higher_is_better`, whose keys have no split.

    Returns:
      True if higher is better, False if lower is better, and None if that is unknown.
    """
    prefix, _, name = metric.partition("/") if "/" in metric else ("", "", metric)
    for key in (name, name.partition("/")[0]):
        if key in declared:
            return declared[key]
    if name in _BUILT_IN_ACCURACIES or prefix == "fewshot":
        return True
    return False if name.endswith("loss") else None
