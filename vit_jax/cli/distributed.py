"""The flags that make a command one of several processes."""

import argparse
import os
import sys

import vit_jax
from vit_jax.console import console
from vit_jax.errors import UserError

_SETTINGS = ("coordinator", "num_processes", "process_id")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("multi-host", "Slurm and TPU pods supply the last three.")
    group.add_argument("--distributed", action="store_true", help="join a job's other processes")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", metavar="N", type=int)
    group.add_argument("--process-id", metavar="I", type=int, help="from 0")


def join_if_requested(options: argparse.Namespace) -> bool:
    """Returns whether the job is distributed. Only its primary process then prints."""
    settings = {name: getattr(options, name, None) for name in _SETTINGS}
    if not getattr(options, "distributed", False):
        for name in (name for name, value in settings.items() if value is not None):
            raise UserError(f"--{name.replace('_', '-')} needs --distributed.")
        return False
    from vit_jax.runtime import distributed

    vit_jax.join_cluster(**settings)
    # JAX's libraries write to standard output too, so results use a duplicate descriptor.
    sys.stdout = open(os.dup(1) if distributed.is_primary() else os.devnull, "w")  # noqa: SIM115
    os.dup2(2, 1)
    console.quiet = not distributed.is_primary()
    return True
