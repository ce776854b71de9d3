"""ONNX export."""

import json
from pathlib import Path

import jax
import numpy as np

from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.errors import UserError
from vit_jax.formats.export import serving

try:
    import onnx
    import onnxruntime

    from vit_jax.formats.export.onnx_graph import OPSET, GraphBuilder
except ModuleNotFoundError as error:
    raise UserError("Writing ONNX needs two more packages: pip install onnx onnxruntime") from error

# Protocol buffers are limited to 2 GiB, and serializing one makes several in-memory copies.
MAX_EMBEDDED_WEIGHT_BYTES = 2**30
_IR_VERSION = 9  # The oldest that supports `OPSET`, so that older runtimes read the file.


def write_checkpoint(checkpoint: Checkpoint, file: Path) -> list[str]:
    """Writes the model to `file`, with external data if large. Returns notes for the user."""
    description, arrays = checkpoint.description, checkpoint.weights
    jaxpr = jax.make_jaxpr(serving.create_forward_fn(description))(
        *serving.get_abstract_inputs(description)
    )
    graph, output_name = GraphBuilder("pixels"), serving.get_output_name(description)
    [result] = graph.add_jaxpr(jaxpr, [*sorted(arrays), "pixels"])
    graph.nodes.append(onnx.helper.make_node("Identity", [result], [output_name]))

    def create_value_info(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("batch", *shape))

    inputs_and_outputs = (
        [create_value_info("pixels", description.spec.input_shape)],
        [create_value_info(output_name, jaxpr.out_avals[0].shape[1:])],
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, description.family, *inputs_and_outputs),
        producer_name="vit-jax",
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
    )
    metadata = serving.get_metadata(description)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})

    notes, data_file = [serving.format_usage(description)], file.with_name(f"{file.name}.data")
    is_large = sum(array.nbytes for array in arrays.values()) > MAX_EMBEDDED_WEIGHT_BYTES
    used_names = {name for node in graph.nodes for name in node.input}
    for name, array in (graph.constants | arrays).items():
        if name not in used_names:
            continue
        tensor = onnx.numpy_helper.from_array(np.asarray(array), name)
        if is_large and name in arrays:
            onnx.external_data_helper.set_external_data(tensor, data_file.name)
            onnx.external_data_helper.save_external_data(tensor, str(file.parent))
            tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    file.write_bytes(model.SerializeToString())
    return notes + [f"The weights are in {data_file.name}, which must stay beside it."] * is_large


def run_model(file: Path, pixels: np.ndarray) -> np.ndarray:
    """Returns the outputs of the ONNX model in `file` for normalized `pixels`."""
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return session.run(None, {"pixels": pixels})[0]
