"""Times a large image directory from launch to its first batch, and measures the memory (Linux)."""

import io
import os
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.convert_memory import measure_peak_rss

FIRST_BATCH_SCRIPT = """
import sys, vit_jax
from vit_jax.data.loader import create_training_loader
from vit_jax.data.sources.registry import open_dataset
split = open_dataset(sys.argv[1]).select("train")
options = dict(batch_size=256, seed=0, steps=range(1), shard_batch=dict)
decode = lambda x, _: x | {"image": vit_jax.read_image(x["image"])}
with create_training_loader(split, lambda _: decode, **options) as batches:
    list(batches)
"""


def main() -> None:
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    with tempfile.TemporaryDirectory() as root:
        for classes in (range(100), range(100, 1000)):
            for label in classes:
                (directory := Path(root, f"train/n{label:08}")).mkdir(parents=True)
                (first := directory / "first.JPEG").write_bytes(image.getvalue())
                for index in range(999):
                    os.link(first, f"{directory}/n{label:08}_{index}.JPEG")
            for attempt in ("first", "second"):
                start = time.perf_counter()
                peak = measure_peak_rss("-c", FIRST_BATCH_SCRIPT, root)
                seconds = time.perf_counter() - start
                files = f"{1000 * classes.stop:9,} files"
                print(f"{files}, {attempt:6} {seconds:5.1f} s {peak / 1e6:5.0f} MB")


if __name__ == "__main__":
    main()
