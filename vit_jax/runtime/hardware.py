"""Device capabilities, memory limits and compiler options."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from vit_jax.errors import UserError

# Dense bfloat16. The first matching pattern applies. A TPU v3 or TPU7x chip is two devices.
_PEAK_TERAFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "G?H200": 989,
    "B200": 2250,
    "GB200": 2500,
    "MI300X": 1307,
    "L4": 121,
    "L40S": 362,
    "TPU v3": 61.5,
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5( lite|e)": 197,
    "TPU v5p?": 459,
    "TPU v6( lite|e)": 918,
    "TPU7x": 1155,
}


def has_ampere_gpu() -> bool:
    """Returns whether the device is an NVIDIA GPU with bfloat16 and cuDNN fused attention."""
    device = jax.local_devices()[0]
    return (
        "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8
    )


def _has_bfloat16_amd_gpu() -> bool:
    """CDNA (gfx908 and later) and RDNA 3 (gfx11) or later have bfloat16 matrix units."""
    architecture = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return bool(re.match(r"gfx(90[8a]|9[4-9]|1[1-9]\d\d)", architecture))


@functools.cache
def get_fastest_dtype() -> str:
    """Returns "bfloat16" if the device has native bfloat16 matmuls, and "float32" otherwise."""
    if jax.default_backend() != "cpu":
        is_native = jax.default_backend() == "tpu" or has_ampere_gpu() or _has_bfloat16_amd_gpu()
        return "bfloat16" if is_native else "float32"
    cpu_info = Path("/proc/cpuinfo")
    has_native_bfloat16 = cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return "bfloat16" if has_native_bfloat16 else "float32"


def get_quantized_dtype() -> str:
    """Returns the dtype of 8-bit matmuls: FP8 on NVIDIA Ada, Hopper and later, else int8."""
    has_fp8 = has_ampere_gpu() and float(jax.local_devices()[0].compute_capability) >= 8.9
    return "float8_e4m3fn" if has_fp8 else "int8"


def get_compiler_options() -> dict[str, Any]:
    """Returns the XLA options to pass to `jax.jit` for the default backend."""
    if jax.default_backend() == "cpu":
        # By default XLA uses half of AVX-512's width, and runs matmuls concurrently, so that
        # they evict each other's operands from the cache.
        return {
            "xla_cpu_prefer_vector_width": 512,
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            # This pass would remove the optimization barriers of `ops.cpu_scheduling`.
            "xla_disable_hlo_passes": "cse_barrier_expander",
        }
    # cuBLAS measured faster on these matmuls than Triton's kernels, which are also slow to tune.
    return {"xla_gpu_enable_triton_gemm": False} if has_ampere_gpu() else {}


def get_dispatch_depth() -> int:
    """Returns the number of calls to enqueue behind the running one.

    An accelerator would idle without one. A CPU gains nothing, and each call allocates memory.
    """
    return int(jax.default_backend() != "cpu")


def get_device_memory_bytes() -> int:
    """Returns one device's memory limit in bytes. Simulated CPU devices share the host's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return psutil.virtual_memory().total // jax.local_device_count()


def get_peak_memory_bytes(compiled: Any) -> int:
    """Returns the bytes per device of the arguments, outputs and temporaries of `compiled`."""
    analysis = compiled.memory_analysis()
    output_bytes = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes + output_bytes


def get_peak_flops(dtype: str) -> float | None:
    """Returns the vendor's peak FLOP/s of one device in `dtype`, or None if it is unknown."""
    device_kind = jax.local_devices()[0].device_kind
    peaks = (
        peak
        for pattern, peak in _PEAK_TERAFLOPS.items()
        if re.search(rf"\b{pattern}\b", device_kind)
    )
    return next((1e12 * peak for peak in peaks if dtype == "bfloat16"), None)


def get_cpu_count() -> int:
    """Returns the number of logical CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def translate_out_of_memory_errors(hint: str) -> Iterator[None]:
    """Converts a device out-of-memory error to a `UserError` whose message ends with `hint`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(f"The device ran out of memory. {hint}") from error
