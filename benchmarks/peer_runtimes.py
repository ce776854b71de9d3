"""Benchmark candidates that run timm's models in OpenVINO and ONNX Runtime, on the CPU."""

import functools
import os
import tempfile

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import onnxruntime
import openvino
import torch

from benchmarks import peer_timm
from benchmarks.cases import Case
from benchmarks.timing import Candidate


def create_openvino_latency_candidate(case: Case) -> Candidate:
    """Runs the whole batch as one request, in OpenVINO's latency mode."""
    request = _compile_openvino_model(case, case.batch, "LATENCY").create_infer_request()
    pixels = _get_model_and_pixels(case)[1].numpy()
    return Candidate(lambda: request.infer([pixels], share_inputs=True))


def create_openvino_throughput_candidate(case: Case) -> Candidate:
    """Runs one request per image in OpenVINO's throughput mode, which has a stream per core."""
    queue = openvino.AsyncInferQueue(_compile_openvino_model(case, 1, "THROUGHPUT"))
    images = np.split(_get_model_and_pixels(case)[1].numpy(), case.batch)

    def call() -> None:
        for image in images:
            queue.start_async([image], share_inputs=True)
        queue.wait_all()

    return Candidate(call)


def create_onnx_runtime_candidate(case: Case) -> Candidate:
    """Runs in float32, because ONNX Runtime has no bfloat16 matmul for x86."""
    pixels = _get_model_and_pixels(case)[1]
    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as temporary_directory:
        file, program = f"{temporary_directory}/model.onnx", _export_model(case, case.batch)
        torch.onnx.export(program, (pixels,), file, input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return Candidate(lambda: session.run(None, {"x": pixels.numpy()}))


def _compile_openvino_model(
    case: Case, batch_size: int, performance_hint: str
) -> openvino.CompiledModel:
    model = openvino.convert_model(_export_model(case, batch_size))
    model.reshape([batch_size, 3, case.size, case.size])
    precision = {"bfloat16": "bf16", "float32": "f32"}[case.dtype]
    settings = {"PERFORMANCE_HINT": performance_hint, "INFERENCE_PRECISION_HINT": precision}
    return openvino.Core().compile_model(model, "CPU", settings)


@functools.cache
def _export_model(case: Case, batch_size: int) -> torch.export.ExportedProgram:
    model, pixels = _get_model_and_pixels(case)
    return torch.export.export(model, (pixels[:batch_size],))


@functools.cache
def _get_model_and_pixels(case: Case) -> tuple[torch.nn.Module, torch.Tensor]:
    model, pixels = peer_timm.create_model_and_pixels(case)
    return model.eval().to(memory_format=torch.contiguous_format), pixels.contiguous()
