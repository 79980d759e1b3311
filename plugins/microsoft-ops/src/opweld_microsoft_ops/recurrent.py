"""DynamicQuantizeLSTM  ->  QuantizedStateLSTM(fake-quantized x, dequantized weights)

QuantizedStateLSTM is ONNX's LSTM, except that each time step first quantizes the hidden state h to uint8.
"""

import numpy as np
from onnx import TensorProto

from opweld import Builder, Graph, Node, Operator, Recipe, Value, dims, kernel, require
from opweld_microsoft_ops.mapping import declare_operator
from opweld_native.recurrent import packed_recurrent

INPUTS = ("X", "W", "R", "B?", "sequence_lens?", "initial_h?", "initial_c?", "P?")
ATTRIBUTES = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "input_forget")
ACTIVATIONS_PER_DIRECTION = 3


def _fake_quantize(op: Builder, x: Value) -> Value:
    quantized, scale, zero_point = op.node("DynamicQuantizeLinear", [x], outputs=3).outputs
    return op.Mul(op.Sub(op.Cast(quantized, to=TensorProto.FLOAT), op.Cast(zero_point, to=TensorProto.FLOAT)), scale)


def _import_dynamic_lstm(op: Builder, node: Node) -> tuple[Value, ...]:
    def dequantize_weights(index: int, scale_index: int) -> Value:
        """From [directions, input_size, gates], with a scale per direction, or per direction and gate."""
        scale, zero_point = (
            op.Reshape(node.input(input_index), [0, 1, -1]) for input_index in (scale_index, scale_index + 1)
        )
        centered = op.Sub(op.Cast(node.input(index), to=TensorProto.FLOAT), op.Cast(zero_point, to=TensorProto.FLOAT))
        return op.Transpose(op.Mul(centered, scale), perm=[0, 2, 1])

    inputs = [_fake_quantize(op, node.input(0)), dequantize_weights(1, 8), dequantize_weights(2, 10), *node.inputs[3:8]]
    attrs = {name: node.attrs[name] for name in ATTRIBUTES if name in node.attrs}
    return op.node("QuantizedStateLSTM", inputs, {"direction": "forward"} | attrs, min(len(node.outputs), 3)).outputs


def _build_scan_body(op: Builder, node: Node, direction_index: int, outer: list[Value]) -> Graph:
    """The Scan body over (x, time), carrying (h, c). A finished sequence keeps its state; an empty one has 0."""
    h, c, x = (Value(name, np.dtype(np.float32)) for name in "hcx")
    time = Value("time", np.dtype(np.int64), ())
    w, r, bias, peepholes, lengths = captured = [Value(f"outer{index}", item.dtype) for index, item in enumerate(outer)]
    attrs = node.attrs | {"direction": "forward"}
    if names := attrs.get("activations"):
        require(
            not (direction_index and attrs.keys() & {"activation_alpha", "activation_beta"}),
            "activation_alpha and activation_beta require one direction; got a bidirectional LSTM",
        )
        start = direction_index * ACTIVATIONS_PER_DIRECTION
        attrs["activations"] = names[start : start + ACTIVATIONS_PER_DIRECTION]
    inputs = [op.Unsqueeze(x, [0]), w, r, bias, None, _fake_quantize(op, h), c, peepholes]
    _, new_h, new_c = op.node("LSTM", inputs, attrs, 3).outputs
    is_active, retained = op.Less(time, lengths), [op.Where(op.Greater(lengths, 0), state, 0.0) for state in (h, c)]
    results = [
        op.Where(is_active, new_h, retained[0]),
        op.Where(is_active, new_c, retained[1]),
        op.Where(is_active, new_h, 0.0),
    ]
    return Graph([h, c, x, time, *captured], results, ["next_h", "next_c", "y"], len(captured))


def _define_lstm(op: Builder, node: Node) -> list[Value]:
    x, direction = node.input("X"), node.attrs["direction"]
    reverse_flags, hidden_size = {"forward": [0], "reverse": [1]}.get(direction, [0, 1]), node.attrs["hidden_size"]
    sequence_length, sequence_lens = op.Gather(op.Shape(x), 0), node.optional("sequence_lens")
    lengths = op.Reshape(op.Cast(sequence_lens, to=TensorProto.INT64) if sequence_lens else sequence_length, [-1, 1])
    zeros = op.ConstantOfShape(op.Concat([1], op.Shape(x, start=1, end=2), [hidden_size], axis=0))
    defaults = {name: Value.of(np.zeros((1, gates * hidden_size), np.float32)) for name, gates in (("B", 8), ("P", 3))}
    direction_outputs = []
    for direction_index, reverse in enumerate(reverse_flags):
        h, c, *parameters = (
            op.Gather(node.input(name), [direction_index]) if node.optional(name) else defaults.get(name, zeros)
            for name in ("initial_h", "initial_c", "W", "R", "B", "P")
        )
        outer = [*parameters, lengths]
        scan_attrs = {"scan_input_directions": [reverse] * 2, "scan_output_directions": [reverse], "num_scan_inputs": 2}
        inputs = [h, c, x, op.Range(0, sequence_length, 1), *outer]
        h, c, y = op.node(
            "Scan", inputs, scan_attrs | {"body": _build_scan_body(op, node, direction_index, outer)}, 3
        ).outputs
        direction_outputs.append([y, h, c])
    parts = zip(zip(*direction_outputs, strict=True), (1, 0, 0), strict=True)
    return [op.Concat(*values, axis=axis) for values, axis in parts][: len(node.outputs)]


def _infer_lstm(node: Node) -> None:
    sequence_length, batch, *_ = node.input("X").shape or (dims.make_unknown(), dims.make_unknown())
    state = (1 + (node.attrs["direction"] == "bidirectional"), batch, node.attrs["hidden_size"])
    for output, shape in zip(node.outputs, [(sequence_length, *state), state, state], strict=False):
        output.dtype, output.shape = np.dtype(np.float32), shape


@kernel("QuantizedStateLSTM", dtypes=["float32"])
def quantized_state_lstm(node: Node) -> Recipe:
    return packed_recurrent(Node("LSTM", node.inputs, node.attrs, len(node.outputs)), quantizes_state=True)


OPERATORS = [declare_operator("DynamicQuantizeLSTM", _import_dynamic_lstm)]
QUANTIZED_STATE_LSTM = Operator(
    "QuantizedStateLSTM", _define_lstm, _infer_lstm, inputs=INPUTS, attributes=[f"{name}?" for name in ATTRIBUTES]
)
