"""Interpolation matrices that follow the conventions of the libraries that publish ViTs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

Matrix = Float[np.ndarray, "new old"]


def resize_grid(
    grid: Float[Any, "*layers rows columns width"], shape: tuple[int, int], method: str
) -> Any:
    """Resizes the row and column axes of `grid`.

    Args:
      grid: A NumPy or JAX array.
      shape: The new row and column counts.
      method: A key of `INTERPOLATION_METHODS`.

    Returns:
      The resized float32 array.
    """
    row_matrix, column_matrix = (
        INTERPOLATION_METHODS[method](*sizes)
        for sizes in zip(grid.shape[-3:-1], shape, strict=True)
    )
    return apply_grid_matrices(row_matrix, column_matrix, grid)


def apply_grid_matrices(row_matrix: Matrix, column_matrix: Matrix, grid: Any) -> Any:
    """Applies one matrix per axis of `grid`: a NumPy array, or a JAX array in a train step."""
    einsum = grid.__array_namespace__().einsum
    return einsum("yr,xc,...rcw->...yxw", row_matrix, column_matrix, grid, optimize=True).astype(
        np.float32
    )


def compute_bilinear_matrix(old_size: int, new_size: int) -> Matrix:
    """Samples at pixel centers, without antialiasing."""
    return _evaluate_triangle_kernel(
        _get_sample_centers(old_size, new_size).clip(0, old_size - 1) - np.arange(old_size)
    )


def _compute_bilinear_corners_matrix(old_size: int, new_size: int) -> Matrix:
    """The ViT paper's method, with aligned corners: the first and last samples are preserved."""
    return _evaluate_triangle_kernel(
        np.linspace(0, old_size - 1, new_size)[:, None] - np.arange(old_size)
    )


def _compute_bicubic_matrix(old_size: int, new_size: int) -> Matrix:
    """transformers' method: samples at pixel centers, with edge padding."""
    taps = np.arange(-2, old_size + 2)
    return (
        _evaluate_cubic_kernel(_get_sample_centers(old_size, new_size) - taps, slope=-0.75)
        @ np.eye(old_size)[taps.clip(0, old_size - 1)]
    )


def _compute_bicubic_antialias_matrix(old_size: int, new_size: int) -> Matrix:
    """timm's method: the filter widens when downsampling, and out-of-bounds taps are dropped."""
    weights = _evaluate_cubic_kernel(
        (_get_sample_centers(old_size, new_size) - np.arange(old_size))
        / max(old_size / new_size, 1),
        slope=-0.5,
    )
    return weights / weights.sum(1, keepdims=True)


INTERPOLATION_METHODS: dict[str, Callable[[int, int], Matrix]] = {
    "bilinear": compute_bilinear_matrix,
    "bilinear-corners": _compute_bilinear_corners_matrix,
    "bicubic": _compute_bicubic_matrix,
    "bicubic-antialias": _compute_bicubic_antialias_matrix,
}


def _get_sample_centers(old_size: int, new_size: int) -> Float[np.ndarray, "new 1"]:
    return (np.arange(new_size)[:, None] + 0.5) * old_size / new_size - 0.5


def _evaluate_triangle_kernel(distance: np.ndarray) -> np.ndarray:
    return np.maximum(0, 1 - abs(distance))


def _evaluate_cubic_kernel(distance: np.ndarray, slope: float) -> np.ndarray:
    """Keys's kernel, whose one free parameter is its slope at distance 1."""
    magnitude = abs(distance)
    inner_lobe = (magnitude - 1) * ((slope + 2) * magnitude**2 - magnitude - 1)
    outer_lobe = slope * (magnitude - 1) * (magnitude - 2) ** 2
    return np.select([magnitude < 1, magnitude < 2], [inner_lobe, outer_lobe])
