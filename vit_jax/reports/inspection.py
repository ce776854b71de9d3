"""Builds the report sections of `vit_jax.inspect` from its arrays."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vit_jax.reports import plots
from vit_jax.reports.content import ReportTable, Section
from vit_jax.reports.images import to_rgb

RECEPTIVE_FIELDS_TITLE = "Receptive fields"


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Darkens `image` where the per-patch `heatmap` is low, as in Figure 6 of the ViT paper."""
    brightness = np.interp(heatmap, (heatmap.min(), heatmap.max()), (0.1, 1)).astype("f")
    size = image.shape[1], image.shape[0]
    mask = Image.fromarray(brightness).resize(size, Image.Resampling.BILINEAR)
    return (to_rgb(image) * np.asarray(mask)[..., None]).astype(np.uint8)


def build_rollout_section(
    examples: Sequence[tuple[str, np.ndarray, np.ndarray]], image_count: int
) -> Section:
    """Plots the (name, image, overlay) `examples`, which are the first of `image_count`."""
    column_count = 3 if len(examples) > 4 else 2
    figure, panels = plots.create_image_grid(len(examples), column_count, (3.6, 2.1))
    for axes, (name, image, overlay) in zip(panels, examples, strict=True):
        axes.imshow(np.hstack([to_rgb(image), overlay]))
        axes.set_title(plots.escape_label(name, 40), fontsize=9)
    notes = ["Brightness shows each patch's contribution to the features, min-max normalized."]
    if image_count > len(examples):
        notes.append(
            f"Showing the first {len(examples)} images. rollout/ contains all {image_count:,}."
        )
    return Section("Attention rollout", figure, notes=notes)


def build_distance_section(distances: np.ndarray) -> Section:
    """Plots mean attention `distances` of shape (layers, heads)."""
    figure, (axes,) = plots.create_panels()
    axes.plot(distances, "o", markersize=4, alpha=0.8)
    axes.plot(distances.mean(1), "k-", linewidth=1)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plots.set_labels(axes, "", "Layer", "Mean attention distance, px")
    rows = [[layer, x.min(), x.mean(), x.max()] for layer, x in enumerate(distances.astype(float))]
    table = ReportTable("", ["layer", "min over heads", "mean", "max over heads"], rows)
    note = "Each point is one head. The line is the mean over heads."
    return Section("Attention distance", figure, [table], [note])


def build_filter_section(components: np.ndarray | None) -> Section:
    """Plots the principal `components` of the first layer's filters, if there are any."""
    if components is None:
        return Section("Filters", notes=["This model's first layer has no filters to plot."])
    figure, panels = plots.create_image_grid(len(components), 7, (0.8, 0.8))
    for axes, component in zip(panels, components, strict=True):
        axes.imshow(to_rgb(0.5 + component / (2 * np.abs(component).max())).clip(0, 1))
    note = "Principal components of the first layer's filters, in order of decreasing variance."
    return Section("Filters", figure, notes=[note])


def build_position_section(similarity: np.ndarray | None) -> Section:
    """Plots the cosine `similarity` of position embeddings, if there are any."""
    title = "Position similarity"
    if similarity is None:
        return Section(title, notes=["This model has no single position embedding table."])
    tile_rows, tile_columns, rows, columns = similarity.shape
    padded = np.pad(similarity, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    figure, (axes,) = plots.create_image_grid(1, 1, (7.2, 6))
    mosaic = padded.swapaxes(1, 2).reshape(tile_rows * (rows + 1), tile_columns * (columns + 1))
    heatmap = axes.imshow(mosaic, vmin=-1, vmax=1, interpolation="nearest")
    figure.colorbar(heatmap, label="Cosine similarity")
    note = "Each tile compares the position embedding at its grid location with all the others."
    return Section(title, figure, notes=[note])


def build_receptive_field_section(
    fields: np.ndarray, depths: Sequence[int], radii: np.ndarray, image_count: int
) -> Section:
    """Plots the receptive `fields` of the layers at `depths`, averaged over `image_count`."""
    figure, panels = plots.create_image_grid(len(fields), len(fields), (1.8, 2.1))
    for axes, field, depth, radius in zip(panels, fields, depths, radii, strict=True):
        normalized = np.maximum(field / (field.max() or 1), 1e-3)
        heatmap = axes.imshow(normalized, cmap="magma", norm=LogNorm(1e-3, 1))
        axes.set_title(f"Layer {depth}: {radius:.0f} px", fontsize=9)
    figure.colorbar(heatmap, ax=panels, shrink=0.75, pad=0.01)
    table = ReportTable("", ["layer", "radius, px"], list(zip(depths, radii.tolist(), strict=True)))
    note = (
        "Gradient magnitude of a layer's central feature with respect to each pixel, averaged over "
        f"{image_count:,} image(s) and divided by its maximum. The radius encloses half of the sum."
    )
    return Section(RECEPTIVE_FIELDS_TITLE, figure, [table], [note])
