"""StableHLO export. The weights are arguments, so the model size is not limited."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.filesystem import write_json
from vit_jax.formats import hub
from vit_jax.formats.export import serving

_PROGRAM_FILE_NAME = "model.jax_export"


def write_checkpoint(checkpoint: Checkpoint, directory: Path) -> list[str]:
    """Writes the program, weights and metadata to `directory`. Returns notes for the user."""
    description = checkpoint.description
    export = jax.export.export(
        jax.jit(serving.create_forward_fn(description)), platforms=("cpu", "cuda", "tpu")
    )
    # Otherwise the program would embed the paths of the user's Python files.
    with _omit_source_paths():
        exported = export(*serving.get_abstract_inputs(description))
    directory.mkdir()
    (directory / _PROGRAM_FILE_NAME).write_bytes(exported.serialize())
    (directory / "model.mlir").write_text(exported.mlir_module())
    write_json(directory / "metadata.json", serving.get_metadata(description))
    hub.write_tensors(directory, checkpoint.weights)
    return [serving.format_usage(description)]


def run_model(directory: Path, pixels: np.ndarray) -> np.ndarray:
    """Returns the outputs of the exported model in `directory` for normalized `pixels`."""
    tensors = hub.open_tensors(directory)
    arrays = {name: jax.device_put(tensors.read_tensor(name)) for name in tensors.shapes}
    exported = jax.export.deserialize(bytearray((directory / _PROGRAM_FILE_NAME).read_bytes()))
    return np.asarray(exported.call(arrays, pixels))


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
