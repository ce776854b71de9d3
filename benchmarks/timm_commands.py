"""The timm baseline of `benchmarks.commands`: `predict`, `eval` or `embed` on image files."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def main(
    command: str, model_directory: str, images: str, dtype_name: str, output_file: str = ""
) -> None:
    dtype, root = getattr(torch, dtype_name), Path(images)
    head_arguments = {"num_classes": 0} if command == "embed" else {}
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True, **head_arguments)
    model = model.eval().to(DEVICE, dtype, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = [root] if root.is_file() else sorted(root.glob("**/*.[jJ][pP]*"))
    batch_outputs = []
    # On two cores, DataLoader workers only add overhead.
    for start in range(0, len(files), 16):
        batch = [transform(Image.open(file).convert("RGB")) for file in files[start : start + 16]]
        batch_outputs.append(model(torch.stack(batch).to(DEVICE, dtype)).float().cpu())
    outputs = torch.cat(batch_outputs)
    if command == "embed":
        np.savez(output_file, features=outputs.numpy())
    else:
        print(outputs.softmax(1).topk(5).indices.tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
