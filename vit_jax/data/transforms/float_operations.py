"""RandAugment's photometric operations on float32 pixels, which Pillow would quantize to 8 bits."""

import numpy as np

from vit_jax.data.codecs.images import LUMA_WEIGHTS, Pixels


def apply_photometric_operation(
    name: str, pixels: Pixels, level: float, sign: int, is_deit: bool
) -> Pixels | None:
    """Mirrors `randaugment.OPERATIONS[...][name]`. Returns None for a geometric operation."""
    pixels = pixels.clip(0, 255)
    match name:
        case "AutoContrast":
            low, span = pixels.min((0, 1)), np.ptp(pixels, (0, 1))
            return np.where(span > 0, (pixels - low) * 255 / np.where(span > 0, span, 1), pixels)
        case "Equalize":
            return np.dstack([_equalize_plane(plane) for plane in np.moveaxis(pixels, -1, 0)])
        case "Invert":
            return 255 - pixels
        case "SolarizeAdd":
            return np.where(pixels < 128, np.minimum(255, pixels + int(110 * level)), pixels)
        case "Solarize":
            threshold = 256 - int(256 * level) if is_deit else int(256 * level)
            return np.where(pixels < threshold, pixels, 255 - pixels)
        case "Posterize":
            bits = 4 - int(4 * level) if is_deit else int(4 * level)
            return pixels if bits >= 8 else pixels - pixels % 2 ** (8 - bits)
        case "Color" | "Contrast" | "Brightness" | "Sharpness":
            factor = 1 + 0.9 * sign * level if is_deit else 0.1 + 1.8 * level
            baseline = _compute_baseline(name, pixels)
            return (baseline + factor * (pixels - baseline)).clip(0, 255)
    return None


def _compute_baseline(name: str, pixels: Pixels) -> np.ndarray:
    """Returns the result of the enhancement `name` at factor 0."""
    if name == "Brightness":
        return np.zeros_like(pixels)
    if name == "Sharpness":
        from scipy import ndimage

        kernel = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]])[..., None] / 13
        smoothed = pixels.copy()
        smoothed[1:-1, 1:-1] = ndimage.convolve(pixels, kernel)[1:-1, 1:-1]
        return smoothed
    luma = (pixels @ LUMA_WEIGHTS)[..., None] if pixels.shape[-1] == 3 else pixels
    return luma if name == "Color" else luma.mean(keepdims=True)


def _equalize_plane(plane: np.ndarray) -> np.ndarray:
    ranks = np.searchsorted(np.sort(plane, axis=None), plane)
    return (ranks * (255 / ranks.max())).astype(np.float32) if ranks.max() else plane
