"""The transformers baselines of `benchmarks.transfer`. It prints top-1 accuracy as JSON.

Images are decoded once and kept in memory, and the probe computes each image's features once.
"""

import argparse
import json

import numpy as np
import torch
import transformers
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.timm_finetune import DEVICE, flip_randomly, iterate_steps

WEIGHTS = "facebook/dinov2-small"
BATCH_SIZE = 16
LORA_RANK = 8
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Without hardware support, bfloat16 is slower than float32.
USE_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=("probe", "lora"))
    parser.add_argument("data_directory")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=40, help="of LoRA")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    (images, labels), (test_images, test_labels) = (
        load_split(f"{options.data_directory}/{x}", options.size) for x in ("train", "test")
    )
    backbone = transformers.AutoModel.from_pretrained(WEIGHTS).to(DEVICE)
    head = torch.nn.Linear(backbone.config.hidden_size, int(labels.max()) + 1, device=DEVICE)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    if options.method == "probe":
        train_probe(head, compute_features(backbone, images), labels)
    else:
        backbone = train_lora(backbone, head, images, labels, options.steps)
    predictions = head(compute_features(backbone, test_images)).argmax(1)
    print(json.dumps({"eval/top1": (predictions == test_labels).float().mean().item()}))


def train_probe(head: torch.nn.Module, features: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), lr=3e-3, weight_decay=0)
    for indices in iterate_steps(optimizer, 30 * len(labels) // 128, len(labels), 128):
        torch.nn.functional.cross_entropy(head(features[indices]), labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_lora(
    backbone: torch.nn.Module,
    head: torch.nn.Module,
    images: torch.Tensor,
    labels: torch.Tensor,
    step_count: int,
) -> torch.nn.Module:
    """Returns the backbone with merged adapters."""
    import peft  # The probe does not pay for this import.

    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    model = peft.get_peft_model(backbone, config).train()
    adapters = [x for x in model.parameters() if x.requires_grad]
    parameters = [*adapters, *head.parameters()]
    groups = [{"params": adapters, "lr": 1.2e-4}, {"params": head.parameters(), "lr": 2e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    for indices in iterate_steps(optimizer, step_count, len(labels), BATCH_SIZE):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=USE_BFLOAT16):
            features = model(flip_randomly(normalize_images(images[indices]))).pooler_output
            loss = torch.nn.functional.cross_entropy(head(features), labels[indices])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


@torch.no_grad()
def compute_features(backbone: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    dtype = torch.bfloat16 if USE_BFLOAT16 else torch.float32
    backbone = backbone.eval().to(dtype)
    batches = (normalize_images(x).to(dtype) for x in images.split(BATCH_SIZE))
    return torch.cat([backbone(pixels).pooler_output.float() for pixels in batches])


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    return v2.functional.normalize(images.to(DEVICE).permute(0, 3, 1, 2) / 255, MEAN, STD)


def load_split(directory: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies the resizing and cropping of the model's image processor."""
    resize = v2.Resize(size * 256 // 224, v2.InterpolationMode.BICUBIC)
    examples = ImageFolder(directory, v2.Compose([resize, v2.CenterCrop(size), np.asarray]))
    images = np.stack([examples[index][0] for index in range(len(examples))])
    return torch.from_numpy(images), torch.tensor(examples.targets, device=DEVICE)


if __name__ == "__main__":
    main()
