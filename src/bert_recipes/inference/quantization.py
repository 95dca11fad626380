"""Rewrites an ONNX graph to hold its matrices in int8, and to multiply in integers.

It differs from ONNX Runtime's `quantize_dynamic` in that each token has its own scale, and not the batch as a whole.
A text's answer therefore does not depend on the other texts in its batch, and one large state does not blur the rest.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_LARGEST_WEIGHT = 63  # Without VNNI, a CPU adds two products in 16 bits, which larger weights would overflow.
_LARGEST_STATE = 127
_FEWEST_COLUMNS = 64  # A narrower matrix is an output layer, which is small and decides much.
_TINY = 1e-12


def _quantized(matrix: NDArray[Any], axis: int, largest: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns integers and their scales. The values along `axis` share a scale."""
    scales = np.maximum(np.abs(matrix).max(axis, keepdims=True) / largest, _TINY).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self.nodes: list[Any] = []
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:  # The exporter keeps equal weights once.
            if node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
        self._made: dict[tuple[Any, ...], tuple[str, str]] = {}  # Layers may share a matrix, or an input.
        self._names = (f"int8/{number}" for number in itertools.count())
        self._one, self._middle = self._constant(np.float32(1)), self._constant(np.uint8(_LARGEST_STATE + 1))
        size = self._node("Cast", self._node("Size", graph.input[0].name), to=TensorProto.FLOAT)
        self._unfolded_one = self._node("Min", size, self._one)

    def _constant(self, value: Any) -> str:
        name = next(self._names)
        self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def _node(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or next(self._names)
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _is_matrix(self, name: str) -> bool:
        tensor = self.constants.get(name)
        is_floats = tensor is not None and tensor.data_type == TensorProto.FLOAT
        return bool(tensor and is_floats and len(tensor.dims) == 2 and min(tensor.dims) >= _FEWEST_COLUMNS)

    def _weights(self, name: str, is_transposed: bool) -> tuple[str, str]:
        key = ("weights", self.constants[name].name, is_transposed)
        if key not in self._made:
            matrix = numpy_helper.to_array(self.constants[name])
            integers, scales = _quantized(matrix.T if is_transposed else matrix, 0, _LARGEST_WEIGHT)
            self._made[key] = self._constant(integers), self._constant(scales[0])
        return self._made[key]

    def _states(self, name: str) -> tuple[str, str]:
        key = ("states", name)
        if key not in self._made:
            largest = self._node("ReduceMax", self._node("Abs", name), axes=[-1])
            scales = self._node("Mul", largest, self._constant(np.float32(1 / _LARGEST_STATE)))
            scales = self._node("Max", scales, self._constant(np.float32(_TINY)))
            scaled = self._node("Mul", name, self._node("Reciprocal", scales))
            self._made[key] = self._node("QuantizeLinear", scaled, self._one, self._middle), scales
        return self._made[key]

    def _product(self, node: Any, is_transposed: bool) -> None:
        states, state_scales = self._states(node.input[0])
        weights, weight_scales = self._weights(node.input[1], is_transposed)
        sums = self._node("Cast", self._node("MatMulInteger", states, weights, self._middle), to=TensorProto.FLOAT)
        # In this form, and with a factor that is no constant, ONNX Runtime applies the scales in the product's kernel.
        sums = self._node("Mul", sums, self._node("Mul", self._unfolded_one, weight_scales))
        if len(node.input) == 2:
            self._node("Mul", sums, state_scales, output=node.output[0])
        else:
            self._node("Add", self._node("Mul", sums, state_scales), node.input[2], output=node.output[0])

    def _look_up(self, node: Any) -> None:
        key = ("table", self.constants[node.input[0]].name)
        if key not in self._made:
            integers, scales = _quantized(numpy_helper.to_array(self.constants[node.input[0]]), 1, _LARGEST_STATE)
            self._made[key] = self._constant(integers), self._constant(scales)
        rows, row_scales = (self._node("Gather", table, node.input[1]) for table in self._made[key])
        self._node("Mul", self._node("Cast", rows, to=TensorProto.FLOAT), row_scales, output=node.output[0])

    def add(self, node: Any) -> None:
        stated = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        is_plain = not stated.get("transA") and stated.get("alpha", 1) == stated.get("beta", 1) == 1
        if node.op_type in ("MatMul", "Gemm") and is_plain and self._is_matrix(node.input[1]):
            self._product(node, bool(stated.get("transB")))
        elif node.op_type == "Gather" and not stated.get("axis") and self._is_matrix(node.input[0]):
            self._look_up(node)
        else:
            self.nodes.append(node)


def _names_read(nodes: list[Any]) -> set[str]:
    branches = (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))
    return {name for node in nodes for name in node.input}.union(*(_names_read(graph.node) for graph in branches))


def in_int8(model: Any) -> Any:
    """Takes and returns a model of `onnx`, of opset 17."""
    graph, rewriter = model.graph, _Rewriter(model.graph)
    for node in graph.node:
        rewriter.add(node)
    read = _names_read(rewriter.nodes)
    nodes = [node for node in rewriter.nodes if node.output[0] in read or node.output[0] not in rewriter.constants]
    read = _names_read(nodes)
    constants = [tensor for name, tensor in rewriter.constants.items() if name in read and name == tensor.name]
    rewritten = helper.make_graph(nodes, graph.name, graph.input, graph.output, constants)
    return helper.make_model(rewritten, opset_imports=model.opset_import, ir_version=model.ir_version)
