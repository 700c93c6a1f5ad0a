"""Small generated ONNX networks with the inputs and outputs of the pretrained ones."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

YUNET_CHANNELS = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}
SQUARE_SIZE = 96


class GraphBuilder:
    def __init__(self, input_shape):
        self.input_shape, self.nodes, self.constants = input_shape, [], []

    def add_node(self, operator, *inputs, output=None, **attributes):
        names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
        output = output or f"node{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(onnx.numpy_helper.from_array(array, f"value{len(self.constants)}"))
        return self.constants[-1].name

    def write_model(self, path, output_names, **metadata):
        def describe_tensor(name, shape=None):
            return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs = [describe_tensor("input", self.input_shape)]
        outputs = [describe_tensor(name) for name in output_names]
        graph = onnx.helper.make_graph(self.nodes, "graph", inputs, outputs, self.constants)
        opsets = [onnx.helper.make_opsetid("", 13)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
        return path


def write_voice_network(path, seed=0, *, feature_count=48, has_bands_first=False):
    """Write a network that projects the standard deviation of each of 80 bands."""
    graph = GraphBuilder(["N", 80, "T"] if has_bands_first else ["N", "T", 80])
    squares = graph.add_node("Mul", "input", "input")
    variances = graph.add_node("ReduceMean", squares, axes=[1 + has_bands_first], keepdims=0)
    weights = np.random.default_rng(seed).normal(size=(80, feature_count))
    output = graph.add_node("MatMul", graph.add_node("Sqrt", variances), weights - weights.mean(0))
    return graph.write_model(path, [output])


def write_face_network(path, seed=0, *, has_channels_last=False, **metadata):
    """Write a network that projects the mean colour of 4 x 4 cells, less mid grey."""
    graph = GraphBuilder([1, 112, 112, 3] if has_channels_last else [1, 3, 112, 112])
    planes = (
        graph.add_node("Transpose", "input", perm=[0, 3, 1, 2]) if has_channels_last else "input"
    )
    cells = graph.add_node("AveragePool", planes, kernel_shape=[28, 28], strides=[28, 28])
    centered = graph.add_node("Sub", graph.add_node("Flatten", cells), 128.0)
    weights = np.linalg.qr(np.random.default_rng(seed).normal(size=(48, 48)))[0]
    return graph.write_model(path, [graph.add_node("MatMul", centered, weights)], **metadata)


def write_random_detector(path):
    """Write a network whose YuNet outputs are random functions of each cell's mean colour."""
    graph, rng, outputs = GraphBuilder([1, 3, 640, 640]), np.random.default_rng(0), []
    for name, channel_count in YUNET_CHANNELS.items():
        for stride in 8, 16, 32:
            cells = graph.add_node(
                "AveragePool", "input", kernel_shape=[stride] * 2, strides=[stride] * 2
            )
            weights = rng.uniform(0, 0.004, (channel_count, 3, 1, 1))
            values = graph.add_node("Conv", cells, weights, kernel_shape=[1, 1])
            values = graph.add_node("Transpose", values, perm=[0, 2, 3, 1])
            shape = [1, -1, channel_count]
            outputs.append(graph.add_node("Reshape", values, shape, output=f"{name}_{stride}"))
    return graph.write_model(path, outputs)


def write_square_detector(path):
    """Write a YuNet stand-in that detects squares of 96 pixels on black, on a grid of 32."""
    graph, outputs = GraphBuilder([1, 3, 640, 640]), []
    is_lit = graph.add_node("Clip", graph.add_node("ReduceMax", "input", axes=[1]), 0.0, 1.0)
    cells = graph.add_node("AveragePool", is_lit, kernel_shape=[32, 32], strides=[32, 32])
    coverage = graph.add_node(
        "AveragePool", cells, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    )
    scores = graph.add_node("Reshape", graph.add_node("Pow", coverage, 8.0), [1, -1, 1])
    landmarks = 0.5 + 3 * np.array([-0.15, -0.04, 0.15, -0.04, 0, 0.13, -0.13, 0.3, 0.13, 0.3])
    constants = {"cls": [0.0], "obj": [1.0], "bbox": [0.5, 0.5, *np.log([3, 3])], "kps": landmarks}
    for name, row in constants.items():
        for stride in 8, 16, 32:
            is_score = (name, stride) == ("cls", 32)
            values = scores if is_score else np.tile(row, (1, (640 // stride) ** 2, 1))
            outputs.append(graph.add_node("Identity", values, output=f"{name}_{stride}"))
    return graph.write_model(path, outputs)
