"""Multi-process execution on JAX's distributed runtime."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.errors import UserError, summarize_error

_HEARTBEAT_TIMEOUT_SECONDS = 60
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_PEER_FAILURE_PATTERNS = ("Gloo", "NCCL", "coordination service", "Connection reset")
_SLURM_STEP_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)
_VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def join_cluster(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Initializes JAX's distributed runtime. Call it before any other use of JAX.

    JAX detects omitted arguments from Slurm, Open MPI, Kubernetes or the TPU runtime.

    Args:
        coordinator: The address of process 0, as HOST:PORT.
        num_processes: The number of processes in the job.
        process_id: The zero-based index of this process.
    """
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator and not (host and port.isdecimal()):
        raise UserError(f"coordinator must have the form HOST:PORT, not {coordinator}.")
    if None not in (num_processes, process_id) and process_id not in range(num_processes or 0):
        raise UserError(
            f"process_id={process_id} is out of range for num_processes={num_processes}. "
            "Process IDs start from 0."
        )
    is_fully_specified = None not in (coordinator, num_processes, process_id)
    detection_method, device_ids = "deactivate" if is_fully_specified else None, None
    if not is_fully_specified and _is_slurm_task(os.environ):
        # JAX's default is the one GPU at index SLURM_LOCALID, whatever the task was allocated.
        detection_method, device_ids = "slurm", _get_slurm_device_ids(os.environ)
    # The service's signal handler would suppress SIGTERM in commands that do not poll for it.
    jax.config.update("jax_enable_preemption_service", False)
    # Only process 0 writes the cache. A step that it loads and the others compile can deadlock.
    jax.config.update("jax_enable_compilation_cache", False)
    # Steps that differ only in source locations can deadlock too. They differ after process 0 has
    # traced the same functions for its batch preview image.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=device_ids,
            cluster_detection_method=detection_method,
            coordinator_bind_address=coordinator if host in _LOOPBACK_HOSTS else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the cluster ({summarize_error(error)}). If no scheduler supplies them, "
            "pass --coordinator, --num-processes and --process-id."
        ) from error


def _is_slurm_task(environment: Mapping[str, str]) -> bool:
    """Returns False under `mpirun`, whose processes inherit its daemon's Slurm step variables."""
    is_in_step = all(name in environment for name in _SLURM_STEP_VARIABLES)
    return is_in_step and "OMPI_COMM_WORLD_RANK" not in environment


def _get_slurm_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Returns indices into the task's visible GPUs, or None to leave the choice to JAX.

    A task uses every GPU that is bound to it. Tasks that see the same GPUs partition them evenly.
    """
    node_gpu_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    visible_devices = next(
        (environment[x] for x in _VISIBLE_DEVICE_VARIABLES if x in environment), None
    )
    gpu_count = (
        node_gpu_count if visible_devices is None else len(re.findall(r"[^,\s]+", visible_devices))
    )
    if not gpu_count or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # The value is COUNT or TYPE:COUNT.
    gpus_per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if gpus_per_task == str(gpu_count) or gpu_count < node_gpu_count:
        return list(range(gpu_count))
    device_count = max(1, gpu_count // _count_local_tasks(environment))
    start = int(environment["SLURM_LOCALID"]) * device_count % gpu_count
    return list(range(start, start + device_count))


def _count_local_tasks(environment: Mapping[str, str]) -> int:
    """Parses Slurm's run-length encoding, in which "2(x3),1" is 2, 2, 2 and 1 tasks."""
    encoded = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get(
        "SLURM_TASKS_PER_NODE", environment["SLURM_NTASKS"]
    )
    task_counts = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", encoded)
        for _ in range(int(repeats or 1))
    ]
    return task_counts[min(int(environment.get("SLURM_NODEID", 0)), len(task_counts) - 1)]


def is_single_process() -> bool:
    """Returns whether the job has exactly one process."""
    return jax.process_count() == 1


def is_primary() -> bool:
    """Returns whether this is the process that writes logs and results."""
    return jax.process_index() == 0


def block_if_cpu[T](results: T) -> T:
    """Blocks on the CPU backend, which runs queued programs in any order.

    Collectives would deadlock if processes ran them in different orders.

    Args:
        results: A pytree of arrays that may still be computing.

    Returns:
        `results`.
    """
    return jax.block_until_ready(results) if jax.default_backend() == "cpu" else results


def run_on_primary[T](action: Callable[[], T]) -> T:
    """Calls a function in the primary process, and broadcasts its result or error.

    Args:
        action: A function with a JSON-serializable result. If it raises `UserError` or `OSError` in
            a multi-process job, every process raises `UserError`.

    Returns:
        The result of `action`, in every process.
    """
    if is_single_process():
        return action()
    outcome: dict[str, Any] = {}
    if is_primary():
        try:
            outcome["result"] = action()
        except (UserError, OSError) as error:
            outcome["error"] = str(error)
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    length = multihost_utils.broadcast_one_to_all(np.int32(len(message)))
    message = multihost_utils.broadcast_one_to_all(np.resize(message, int(length)))
    outcome = json.loads(message.astype(np.uint8).tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


@contextlib.contextmanager
def translate_peer_failures() -> Iterator[None]:
    """Converts runtime errors that are caused by the failure of another process to `UserError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_single_process() or not any(
            pattern in str(error) for pattern in _PEER_FAILURE_PATTERNS
        ):
            raise
        raise UserError(
            "Another process of this job has died or cannot be reached. Restart all processes to "
            f"resume from the last checkpoint. ({summarize_error(error)[:160]})"
        ) from error
