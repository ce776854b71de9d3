"""Measures the peak memory of converting a ViT-L/16, relative to its weights' size (Linux only)."""

import tempfile
import time
from pathlib import Path

from benchmarks.launches import measure_peak_rss

CREATE_CHECKPOINT_SCRIPT = (
    "import sys, vit_jax; vit_jax.convert(vit_jax.create('ViT-L/16'), sys.argv[1])"
)
WEIGHT_BYTES = 4 * 304_326_632


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "source.npz")
        measure_peak_rss("-c", CREATE_CHECKPOINT_SCRIPT, source)
        baseline = measure_peak_rss("-c", "import jax, vit_jax; vit_jax.convert; jax.devices()")
        print(f"Weights: {WEIGHT_BYTES / 1e9:.2f} GB. Baseline process: {baseline / 1e9:.2f} GB.")
        for target in ("native", "npz", "hf", "timm", "onnx", "stablehlo"):
            with tempfile.TemporaryDirectory() as output_directory:
                start = time.perf_counter()
                peak = measure_peak_rss(
                    "-m", "vit_jax", "convert", source, f"{output_directory}/out", "--to", target
                )
                seconds = time.perf_counter() - start
            print(
                f"{target:10} {(peak - baseline) / WEIGHT_BYTES:.2f}x the weights, {seconds:.0f} s"
            )


if __name__ == "__main__":
    main()
