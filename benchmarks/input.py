"""Times whole training batches from our loader, timm's and torchvision's, on the same cores.

Each does an antialiased random crop and a flip, and returns uint8. Our cache is off.
"""

import argparse
import collections
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
import timm.data
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import vit_jax
from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.loader import create_training_loader
from vit_jax.data.sources.listing import find_images
from vit_jax.data.sources.registry import open_dataset
from vit_jax.data.transforms import augmentation
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.data.transforms.randaugment import POLICIES
from vit_jax.data.workers import MAX_THREADS, get_default_worker_count
from vit_jax.runtime import allocator, hardware

CORES = hardware.get_cpu_count()


def time_vit_jax(
    directory: Path, size: int, batch_size: int, batches: int, policy: str = "none"
) -> Iterator:
    split, reader = open_dataset(str(directory)).select("train"), RegionReader(3, upright=True)
    augment = augmentation.Augmentation(
        reader, (size, size), Preprocessing(), "inception", True, POLICIES[policy]
    )
    workers = CORES if CORES > MAX_THREADS else get_default_worker_count(0, (size, size))
    options = dict(
        batch_size=batch_size, seed=0, steps=range(10**8), shard_batch=dict, workers=workers
    )
    with create_training_loader(split, lambda _: augment, **options) as loaded:
        yield from time_rounds(loaded, batches)


def time_rounds(loaded: Iterator, batches: int) -> Iterator[float]:
    """Times `batches` at a time, once the buffer that filled while others ran has drained."""
    while True:
        collections.deque(itertools.islice(loaded, batches // 2), 0)
        start = time.perf_counter()
        collections.deque(itertools.islice(loaded, batches), 0)
        yield time.perf_counter() - start


def time_torch_loader(
    dataset: object, batch_size: int, batches: int, collate: object = None
) -> Iterator:
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    options = dict(num_workers=CORES, multiprocessing_context="fork")
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, collate_fn=collate, **options
    )
    yield from time_rounds(iter(loader), batches)


def time_timm(
    directory: Path, size: int, batch_size: int, batches: int, policy: str | None = None
) -> Iterator:
    transform = timm.data.create_transform(
        size,
        is_training=True,
        use_prefetcher=True,  # Defers normalization to the device.
        color_jitter=0,
        interpolation="bilinear",
        scale=(0.05, 1),
        auto_augment=policy,
    )
    dataset = timm.data.ImageDataset(str(directory), transform=transform)
    return time_torch_loader(dataset, batch_size, batches, timm.data.loader.fast_collate)


def time_torchvision(directory: Path, size: int, batch_size: int, batches: int) -> Iterator:
    transform = v2.Compose([v2.RandomResizedCrop(size, scale=(0.05, 1)), v2.RandomHorizontalFlip()])
    dataset = torchvision.datasets.ImageFolder(
        directory, transform, loader=lambda path: torchvision.io.decode_image(path, "RGB")
    )
    return time_torch_loader(dataset, batch_size, batches)


def write_copies(
    directory: Path, photos: list[Path], size: tuple[int, int] | None, suffix: str
) -> Path:
    (directory / "all").mkdir(parents=True)
    for index, photo in enumerate(photos):
        if size is None:
            (directory / f"all/{index}{suffix}").write_bytes(photo.read_bytes())
            continue
        pixels = np.asarray(Image.open(photo).convert("RGB").resize(size))
        if size[0] > 1000:  # An enlargement is too smooth, so it is given a sensor's noise.
            noise = np.random.default_rng(index).integers(-6, 7, (*pixels.shape[:2], 1), np.int16)
            pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"all/{index}{suffix}", quality=92)
    return directory


def compare_loaders(title: str, images: int, loaders: dict[str, Iterator]) -> None:
    rounds = [{name: next(loader) for name, loader in loaders.items()} for _ in range(3)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in loaders}
    for loader in loaders.values():
        loader.close()
    print(title)
    for name, value in seconds.items():
        print(
            f"  {name:26}{images / value:9,.0f} images/s {seconds['timm'] / value:6.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", help="photographs; those with a side of 480 to 640 px are used"
    )
    parser.add_argument("--quick", action="store_true", help="leave out tiny and huge images")
    options = parser.parse_args()
    allocator.retain_freed_memory()  # As our command does. The peers' workers inherit it.
    photos = map(Path, find_images([options.directory]))
    photos = [x for x in photos if 480 <= max(Image.open(x).size) <= 640]
    kilobytes = np.mean([x.stat().st_size for x in photos]) / 1000
    print(f"{CORES} cores; {len(photos)} photographs of {kilobytes:.0f} kB on average")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = write_copies(Path(temporary_directory, "medium"), photos, None, ".jpg")
        vit_jax.pack(directory, packed := Path(temporary_directory, "packed"), size=320)
        workload = 224, 64, 12 * CORES
        compare_loaders("JPEG, about 500 x 375", workload[1] * workload[2], {
            "timm": time_timm(directory, *workload),
            "torchvision v2": time_torchvision(directory, *workload),
            "vit-jax": time_vit_jax(directory, *workload),
            "vit-jax, packed at 320 px": time_vit_jax(packed, *workload),
        })  # fmt: skip
        compare_loaders("The same with DeiT's RandAugment", workload[1] * workload[2], {
            "timm": time_timm(directory, *workload, "rand-m9-mstd0.5-inc1"),
            "vit-jax": time_vit_jax(directory, *workload, "deit"),
        })  # fmt: skip
        if options.quick:
            return
        loaders = {"timm": time_timm, "torchvision v2": time_torchvision, "vit-jax": time_vit_jax}
        for title, copies, size, suffix, workload in [
            ("PNG, 32 x 32", photos, (32, 32), ".png", (32, 128, 30 * CORES)),
            ("JPEG, 12 megapixels", photos[:6], (4000, 3000), ".jpg", (224, 4, 12 * CORES)),
        ]:
            directory = write_copies(Path(temporary_directory, suffix[1:]), copies, size, suffix)
            compare_loaders(
                title,
                workload[1] * workload[2],
                {name: x(directory, *workload) for name, x in loaders.items()},
            )


if __name__ == "__main__":
    main()
