"""Times a sweep of eight learning rates against eight `train` commands, with cold caches."""

import tempfile
import time
from pathlib import Path

from benchmarks import launches

LEARNING_RATES = [round(5e-4 * 1.5**power, 5) for power in range(8)]
FIELDS = {"dataset": "digits", "model.name": "ViT-Ti/2", "model.depth": 3, "model.width": 48}
FIELDS |= {"model.mlp_width": 96, "pp.crop": 8, "batch": 64, "total_steps": 150, "report": False}
EXPERIMENT = f"""
from vit_jax.sweeps import Experiment, Stage, grid

def get_experiment(scale):
    settings = {{"config": "pretrain", **{FIELDS}}}
    return Experiment("Rates", [Stage("rates", settings, [grid({{"base_lr": {LEARNING_RATES}}})])])
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        (file := Path(temporary_directory, "rates.py")).write_text(EXPERIMENT)
        commands = {
            "sweep": [["vit_jax", "sweep", file, f"--workdir={temporary_directory}/sweep"]],
            "commands": [
                launches.create_train_command(
                    "pretrain", FIELDS | {"base_lr": x}, f"{temporary_directory}/{x}"
                )
                for x in LEARNING_RATES
            ],
        }
        seconds = {}
        for name, command_list in commands.items():
            start_time = time.perf_counter()
            for command in command_list:
                launches.run_module(
                    command, {"JAX_COMPILATION_CACHE_DIR": f"{temporary_directory}/{name}-cache"}
                )
            seconds[name] = time.perf_counter() - start_time
            print(f"{name}: {seconds[name]:.1f} s", flush=True)
        print(f"{seconds['commands'] / seconds['sweep']:.2f}x")


if __name__ == "__main__":
    main()
