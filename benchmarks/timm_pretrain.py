"""The timm baseline of `benchmarks.pretrain`: trains with AdamW, and prints top-1 as JSON."""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np
import timm
import timm.optim
import torch

from benchmarks import timm_finetune

MODEL_ARGUMENTS = dict(patch_size=7, embed_dim=96, depth=4, num_heads=3, img_size=28, in_chans=1)
BATCH_SIZE, TRAIN_EXAMPLE_COUNT = 128, 55_000  # The remainder is the validation set.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    (images, labels), test_split = (
        _load_split(options.data_directory, split) for split in ("train", "t10k")
    )
    model = timm.models.VisionTransformer(
        num_classes=10, class_token=False, global_pool="avg", fc_norm=False, **MODEL_ARGUMENTS
    ).to(timm_finetune.DEVICE)
    groups = timm.optim.param_groups_weight_decay(model, 0.1, model.no_weight_decay())
    optimizer = torch.optim.AdamW(groups, lr=options.learning_rate, fused=True)
    forward, timestamps = torch.compile(model, dynamic=False) if options.compile else model, []
    for indices in timm_finetune.iterate_steps(
        optimizer, options.steps, TRAIN_EXAMPLE_COUNT, BATCH_SIZE
    ):
        pixels = timm_finetune.flip_randomly(timm_finetune.normalize_images(images[indices]))
        timm_finetune.train_step(forward, optimizer, pixels, labels[indices])
        timestamps.append(time.perf_counter())
    result = {
        "val/top1": timm_finetune.compute_top1(
            model, images[TRAIN_EXAMPLE_COUNT:], labels[TRAIN_EXAMPLE_COUNT:]
        ),
        "eval/top1": timm_finetune.compute_top1(model, *test_split),
        "seconds_per_step": float(np.diff(timestamps)[len(timestamps) // 2 :].mean()),
    }
    print(json.dumps(result))


def _load_split(data_directory: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read_idx(name: str, header_size: int) -> torch.Tensor:
        content = gzip.decompress((data_directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_size)

    return read_idx("images-idx3", 16).reshape(-1, 28, 28, 1), read_idx("labels-idx1", 8).long()


if __name__ == "__main__":
    main()
