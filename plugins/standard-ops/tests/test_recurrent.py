import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
SIZES = [{"t": 1, "n": 1}, {"t": 5, "n": 3}, {"t": 9, "n": 14}]


def draw_weights(rng, shape):
    return rng.standard_normal(shape) * 0.3


def make_layer(op, attrs="", direction="forward", inputs="x, W, R, B, , h, c", hidden=37):
    direction_count, rows = 1 + (direction == "bidirectional"), GATES[op] * hidden
    names = [name.strip() for name in inputs.split(",")][: 8 if op == "LSTM" else 6]
    types = {
        "x": "float[t,n,11]",
        "w": f"float[{direction_count},{rows},11]",
        "r": f"float[{direction_count},{rows},{hidden}]",
        "b": f"float[{direction_count},{2 * rows}]",
        "l": "int32[n]",
        "h": f"float[{direction_count},n,{hidden}]",
        "c": f"float[{direction_count},n,{hidden}]",
        "p": f"float[{direction_count},{3 * hidden}]",
    }
    declared = ", ".join(f"{types[name.lower()]} {name}" for name in names if name)
    outputs = ["y", "yh", "yc"][: 3 if op == "LSTM" else 2]
    text = f"""({declared}) => ({", ".join(f"float[] {name}" for name in outputs)})
        {{ {", ".join(outputs)} = {op}<hidden_size={hidden}, direction="{direction}"{attrs}>({", ".join(names)}) }}"""
    return text, {name: draw_weights for name in names if name and name != "l"}


def assert_runs(kernel, text, values, sizes=SIZES, oracle=run_onnxruntime, threads=0):
    options = opweld.SessionOptions(threads)
    options.disabled_passes = list({"general_recurrent", "onednn_recurrent"} - {kernel})
    options.pass_set = "none"
    settings = {"values": values, "sizes": sizes, "oracle": oracle, "options": options, "near_misses": False}
    testing.assert_fuses(text, {}, [kernel], tolerance=2e-5, **settings)


@pytest.mark.parametrize("kernel", ["general_recurrent", "onednn_recurrent"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attrs"), [("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset=1")])
@pytest.mark.parametrize("inputs", ["x, W, R", "x, W, R, B, , h, c"])
@pytest.mark.onednn
def test_default_options(kernel, direction, op, attrs, inputs):
    assert_runs(kernel, *make_layer(op, attrs, direction, inputs))


@pytest.mark.parametrize("kernel", ["general_recurrent", "onednn_recurrent"])
@pytest.mark.onednn
def test_batch_first(kernel):
    text, values = make_layer("LSTM", direction="bidirectional")
    time_first = testing.parse(text, values=values).model.SerializeToString()

    def run_time_first(_model, feeds):  # ONNX Runtime has no layout=1
        y, h, c = run_onnxruntime(time_first, {name: array.swapaxes(0, 1) for name, array in feeds.items()})
        return [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)]

    text = text.replace("[t,n,", "[n,t,").replace("[2,n,", "[n,2,").replace("LSTM<", "LSTM<layout=1, ")
    assert_runs(kernel, text, values, oracle=run_time_first)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_long_sequences_with_concurrent_input_projection(op, direction, threads):
    sizes = [{"t": t, "n": n} for t, n in [(47, 3), (48, 2), (71, 3), (72, 1), (1201, 1)]]
    assert_runs("general_recurrent", *make_layer(op, direction=direction, hidden=67), sizes, threads=threads)


@pytest.mark.parametrize("op", GATES)
def test_sequence_lens(op):
    text, values = make_layer(op, direction="bidirectional", inputs="x, W, R, B, l, h, c")
    assert_runs("general_recurrent", text, values | {"l": [6, 1, 0, 3, 5, 6, 2, 4]}, [{"t": 6}])


@pytest.mark.parametrize(
    ("op", "attrs", "inputs", "reason"),
    [
        ("LSTM", "", "x, W, R, B, , h, c, P", "peepholes"),
        ("LSTM", ", clip=0.4", "x, W, R, B, , h, c", "a clip"),
        ("LSTM", ", input_forget=1", "x, W, R, B, , h, c", "coupled gates"),
        ("LSTM", "", "x, w, r, b", "a weight is not constant"),
        ("GRU", ", clip=0.4", "x, W, R, B", "a clip"),
        (
            "LSTM",
            ', activations=["HardSigmoid","ScaledTanh","Softsign"],'
            " activation_alpha=[0.3,1.2], activation_beta=[0.4,0.7]",
            "x, W, R, B",
            "activations",
        ),
    ],
)
@pytest.mark.onednn
def test_options_that_onednn_lacks(op, attrs, inputs, reason):
    text, values = make_layer(op, attrs, inputs=inputs)
    assert_runs("general_recurrent", text, values)
    options = opweld.SessionOptions()
    options.pass_set, options.disabled_passes = "none", ["general_recurrent", "reference"]
    with pytest.raises(opweld.UnsupportedError, match=reason):
        testing.Runner(testing.parse(text).model, options=options)


def test_vanilla_rnn():
    assert_runs("general_recurrent", *make_layer("RNN", ', activations=["Relu", "Tanh"]', "bidirectional"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l": np.int32([9, 1])}, r"sequence_lens must be in \[0, 2\]; got 9"),
        ({"h": np.zeros((1, 3, 37), "f")}, "initial state"),
    ],
)
def test_bad_requests(change, message):
    case = testing.parse(make_layer("GRU", inputs="x, W, R, B, l, h")[0], sizes=[{"t": 2, "n": 2}])
    with pytest.raises(opweld.RunError, match=message):
        testing.Runner(case.model).run(case.requests[0] | change)
