"""Running small graphs on a CPU through ONNX Runtime. This is the only module that imports it."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise it reports to Microsoft, from its import on.

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx.helper import make_graph, make_model, make_opsetid, make_tensor_value_info, np_dtype_to_tensor_dtype
from torch import Tensor

EXTRA_OPERATORS = "com.microsoft"  # The domain of the operators that ONNX Runtime has beyond the standard's.


@cache
def _prepare_runtime() -> None:
    """Once, turn off telemetry, and give a model's hundreds of graphs one pool of as many threads as PyTorch has."""
    onnxruntime.disable_telemetry_events()  # Older builds for Windows do not read the variable above.
    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)


def _declare(name: str, array: NDArray[Any]) -> onnx.TensorProto:
    """Describe an array without its values."""
    tensor = onnx.TensorProto(name=name, data_type=np_dtype_to_tensor_dtype(array.dtype), dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


class OnnxGraph:
    """A function from float32 tensors to float32 tensors, which is given as ONNX nodes.

    The nodes read `inputs`, `constants` and `weights` by name. Weights are large constants: they are kept out of the
    graph's description, which would hold a second copy of them for as long as the graph lives.
    """

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Mapping[str, NDArray[Any]],
        weights: Mapping[str, NDArray[Any]],
    ) -> None:
        _prepare_runtime()
        self._inputs = inputs
        self._outputs = outputs
        graph = make_graph(
            nodes,
            "voxpool",
            [make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in inputs],
            [make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
            + [_declare(name, array) for name, array in weights.items()],
        )
        model = make_model(graph, ir_version=8, opset_imports=[make_opsetid("", 17), make_opsetid(EXTRA_OPERATORS, 1)])

        options = onnxruntime.SessionOptions()
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
        options.add_external_initializers(list(weights), values)
        options.use_per_session_threads = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Otherwise every graph would keep the working memory of its largest step.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Return the outputs for these inputs, both in the order in which they were named."""
        feed = {name: tensor.numpy() for name, tensor in zip(self._inputs, inputs, strict=True)}
        return [torch.from_numpy(output) for output in self._session.run(self._outputs, feed)]
