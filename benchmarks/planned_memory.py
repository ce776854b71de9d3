"""Memory plans for the largest ViTs at the paper's batch size of 4,096, on 80 GiB devices."""

import json
import subprocess
import sys

MODELS = ("ViT-L/16", "ViT-H/14", "ViT-G/14")
DEVICE_COUNTS = (8, 64, 256)
FIELDS = {"device_memory_gb": 80, "fsdp": 8, "scan": True, "dtype": "bfloat16"}


def main() -> None:
    print("model     devices  accum_steps  remat  state GiB  step GiB")
    for model in MODELS:
        for device_count in DEVICE_COUNTS:
            command = [sys.executable, "-m", "vit_jax", "train", "--dry-run", "--json"]
            command += [f"--config=augreg_pretrain:{model},none", f"--devices={device_count}"]
            command += [f"--config.{name}={value}" for name, value in FIELDS.items()]
            plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            state_gib, step_gib = (
                plan[x] / 2**30 for x in ("state_bytes_per_device", "bytes_per_device")
            )
            choices = f"{plan['accum_steps']:13}{plan['remat']!s:>7}"
            print(
                f"{model:10}{device_count:7}{choices}{state_gib:11.2f}{step_gib:10.1f}", flush=True
            )


if __name__ == "__main__":
    main()
