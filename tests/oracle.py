"""The independent oracle of first-party tests: ONNX Runtime with its optimizations off."""

import onnx
import onnxruntime


def create_session(model):
    """`model` is a path, bytes or a ModelProto."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def run_onnxruntime(model, feeds):
    """All outputs. Pass this function as `oracle=` to `opweld.testing`."""
    return create_session(model).run(None, feeds)
