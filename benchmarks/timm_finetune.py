"""The timm baseline of `benchmarks.finetune`: fine-tunes, and prints top-1 accuracy as JSON.

Images are decoded once and kept in memory, which avoids the overhead of DataLoader workers.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator

import numpy as np
import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2 import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHTS = "hf-hub:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
BATCH_SIZE = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    for name in ("--steps", "--size", "--seed"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--batch", type=int, default=BATCH_SIZE)
    parser.add_argument("--weights", default=WEIGHTS, help="a name for timm.create_model")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    (images, labels), test_split = (
        _load_split(f"{options.data_directory}/{x}", options.size) for x in ("train", "test")
    )
    model = timm.create_model(
        options.weights, pretrained=True, num_classes=int(labels.max()) + 1, img_size=options.size
    ).to(DEVICE, memory_format=torch.channels_last)
    for parameter in model.head.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    for indices in iterate_steps(optimizer, options.steps, len(labels), options.batch):
        train_step(
            model, optimizer, flip_randomly(normalize_images(images[indices])), labels[indices]
        )
    print(json.dumps({"eval/top1": compute_top1(model, *test_split)}))


def iterate_steps(
    optimizer: torch.optim.Optimizer, step_count: int, example_count: int, batch_size: int
) -> Iterator[torch.Tensor]:
    """Yields each step's example indices, and sets the learning rate: 10% warmup, cosine decay."""
    warmup_steps, peak_lrs = round(step_count / 10), [x["lr"] for x in optimizer.param_groups]
    epoch_count = math.ceil(step_count * batch_size / example_count)
    order = torch.cat([torch.randperm(example_count) for _ in range(epoch_count)])
    for step in range(step_count):
        cosine = (1 + math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps))) / 2
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * ((step + 1) / warmup_steps if step < warmup_steps else cosine)
        yield order[step * batch_size : (step + 1) * batch_size]


def train_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    pixels: torch.Tensor,
    labels: torch.Tensor,
) -> None:
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(pixels), labels.to(DEVICE))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


@torch.inference_mode()
def compute_top1(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    model = model.eval().bfloat16()
    predictions = [
        model(normalize_images(image_batch).bfloat16()).argmax(1)
        for image_batch in images.split(BATCH_SIZE)
    ]
    return (torch.cat(predictions).cpu() == labels.cpu()).float().mean().item()


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    return images.to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1


def flip_randomly(pixels: torch.Tensor) -> torch.Tensor:
    flips = torch.rand(len(pixels), 1, 1, 1, device=DEVICE) < 0.5
    return torch.where(flips, functional.horizontal_flip(pixels), pixels)


def _load_split(data_directory: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    if DEVICE == "cuda":
        return _load_split_to_gpu(data_directory, size)
    examples = ImageFolder(data_directory, lambda image: np.asarray(image.resize((size, size))))
    images = np.stack([examples[index][0] for index in range(len(examples))])
    return torch.from_numpy(images), torch.tensor(examples.targets)


def _load_split_to_gpu(directory: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Decodes equally sized images on every core, and resizes them on the GPU."""
    examples = ImageFolder(directory, np.array)
    loader = torch.utils.data.DataLoader(examples, 500, num_workers=os.cpu_count())
    batches = (images.to(DEVICE).permute(0, 3, 1, 2) for images, _ in loader)
    resized = torch.cat([functional.resize(images, [size, size]) for images in batches])
    return resized.permute(0, 2, 3, 1), torch.tensor(examples.targets, device=DEVICE)


if __name__ == "__main__":
    main()
