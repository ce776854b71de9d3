"""Benchmark candidates for timm, each with the fastest known settings."""

import contextlib
import functools
from collections.abc import Callable

import timm
import torch
import torch._functorch.config
import torch._inductor.compile_fx
import torch._inductor.config

from benchmarks.cases import TIMM_NAMES, Case
from benchmarks.timing import Candidate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch._functorch.config.force_non_lazy_backward_lowering = True


class _CompilationFinishedError(Exception):
    pass


class _CompiledModel:
    """Wraps `torch.compile`, with a dry run that compiles a call without executing it."""

    def __init__(self, model: torch.nn.Module):
        self._forward = torch.compile(model, backend=self._compile_graph, dynamic=False)
        self._is_dry_run = False

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._forward(pixels)

    def compile(self, call: Callable[[], object]) -> None:
        self._is_dry_run = True
        with contextlib.suppress(_CompilationFinishedError):
            call()
        self._is_dry_run = False

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list) -> Callable:
        compiled = torch._inductor.compile_fx.compile_fx(graph, inputs)

        def run_graph(*arguments: object) -> object:
            if self._is_dry_run:
                raise _CompilationFinishedError
            return compiled(*arguments)

        return run_graph


def create_training_candidate(case: Case, compiled: bool = False) -> Candidate:
    """Uses mixed precision and fused AdamW. Unlike vit-jax's, its input is already normalized."""
    model, pixels, optimizer = _get_training_state(case)
    labels = torch.randint(1000, (case.batch,), device=DEVICE)
    forward = _CompiledModel(model) if compiled else model

    def call() -> object:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=case.dtype == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(forward(pixels), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return _create_candidate(call, forward)


def create_inference_candidate(case: Case, compiled: bool = False) -> Candidate:
    """Casts the whole model, which is faster than autocast. Compilation freezes the weights."""
    torch._inductor.config.freezing = True
    model, pixels = (x.to(getattr(torch, case.dtype)) for x in create_model_and_pixels(case))
    forward = _CompiledModel(model.eval()) if compiled else model.eval()
    return _create_candidate(torch.no_grad()(lambda: forward(pixels)), forward)


create_compiled_training_candidate = functools.partial(create_training_candidate, compiled=True)
create_compiled_inference_candidate = functools.partial(create_inference_candidate, compiled=True)


def get_peak_device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def create_model_and_pixels(case: Case) -> tuple[torch.nn.Module, torch.Tensor]:
    size_arguments = {"img_size": case.size} if "ViT" in case.model else {}
    model = timm.create_model(TIMM_NAMES[case.model], num_classes=1000, **size_arguments)
    pixels = torch.randn(case.batch, 3, case.size, case.size)
    model, pixels = (x.to(DEVICE, memory_format=torch.channels_last) for x in (model, pixels))
    return model, pixels


@functools.cache  # Shared by the eager and compiled steps: two copies of ViT-L would not fit.
def _get_training_state(case: Case) -> tuple[torch.nn.Module, torch.Tensor, torch.optim.Optimizer]:
    model, pixels = create_model_and_pixels(case)
    return model, pixels, torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.1, fused=True)


def _create_candidate(call: Callable[[], object], forward: Callable) -> Candidate:
    if not isinstance(forward, _CompiledModel):
        return Candidate(call, _synchronize)
    return Candidate(call, _synchronize, compile=functools.partial(forward.compile, call))


def _synchronize(_: object) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
