"""Device selection and peak FLOP/s, with a mocked JAX runtime."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from vit_jax.runtime import distributed, hardware

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("tasks_per_node", "local_id", "variables", "expected"),
    [
        ("1(x2)", 0, FOUR_GPUS, [0, 1, 2, 3]),
        ("2(x2)", 1, FOUR_GPUS, [2, 3]),
        ("4(x2)", 3, FOUR_GPUS, [3]),
        ("4(x2),1", 0, FOUR_GPUS | {"SLURM_NODEID": "2"}, [0, 1, 2, 3]),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "h100:2"}, [0, 1]),
        ("2(x2)", 1, FOUR_GPUS | {"CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        ("4(x2)", 2, FOUR_GPUS | {"SLURM_GPUS_PER_TASK": "1"}, [2]),
        ("1(x2)", 0, {"ROCR_VISIBLE_DEVICES": "0,1"}, [0, 1]),
        ("1(x2)", 0, FOUR_GPUS | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("1(x2)", 0, {}, None),
    ],
)
def test_slurm_task_uses_its_allocated_gpus(tasks_per_node, local_id, variables, expected):
    environment = variables | {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "8",
        "SLURM_PROCID": str(local_id),
        "SLURM_LOCALID": str(local_id),
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
    }
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(distributed, "jax") as mock_jax,
    ):
        distributed.join_cluster()
    arguments = mock_jax.distributed.initialize.call_args.kwargs
    assert arguments["local_device_ids"] == expected
    assert arguments["cluster_detection_method"] == "slurm"


@pytest.mark.parametrize(
    ("device_kind", "teraflops"),
    [
        ("TPU v4 lite", 137),
        ("TPU v4", 275),
        ("TPU v5e", 197),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v6e", 918),
        ("TPU7x", 1155),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("AMD Instinct MI300X", 1307),
    ],
)
def test_peak_flops_by_device_kind(monkeypatch, device_kind, teraflops):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(device_kind=device_kind)])
    assert hardware.get_peak_flops("bfloat16") == teraflops * 1e12


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        *((name, "bfloat16") for name in ("gfx90a", "gfx942", "gfx1100")),
        *((name, "float32") for name in ("gfx906", "gfx1030")),
    ],
)
def test_amd_gpu_dtype(monkeypatch, architecture, expected):
    client = SimpleNamespace(platform_version="PJRT C API\nrocm 70000")
    device = SimpleNamespace(client=client, compute_capability=architecture)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert hardware.get_fastest_dtype.__wrapped__() == expected
