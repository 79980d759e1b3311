"""Measures the accuracy of a block-quantized language model in opweld and in ONNX Runtime.

    python language_models.py MODEL TOKENIZER_JSON TEXT [--tokens N]

Prints each engine's perplexity on the text, and the error of its MatMulNBits against a float64 matmul with the
dequantized weights, on the activations that the text produces. MODEL is from ONNX Runtime's builder, with symmetric
4-bit weights. Needs `tokenizers<1`. Exits 1 if opweld is clearly worse in either.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer

import opweld

ENGINES = (onnxruntime, opweld)
CONTEXT_LENGTH = 512
MATMUL_ROWS = 64
MAX_PERPLEXITY_RATIO, MAX_ERROR_RATIO = 1.01, 1.2  # as multiples of ONNX Runtime's


def get_attributes(node: onnx.NodeProto) -> dict:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def make_prompt_feeds(model: onnx.ModelProto, ids: list[int]) -> dict:
    """Returns the feeds for `ids` with an empty KV cache."""
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    settings = get_attributes(attention)
    width = get_attributes(next(node for node in model.graph.node if attention.output[0] in node.input))["K"]
    empty = np.zeros((1, settings["kv_num_heads"], 0, width // settings["num_heads"]), np.float32)
    feeds = {item.name: empty for item in model.graph.input if item.name.startswith("past")}
    return feeds | {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}


def compute_perplexity(session, model: onnx.ModelProto, ids: list[int]) -> float:
    losses = []
    for start in range(0, len(ids) - 1, CONTEXT_LENGTH):
        chunk = ids[start : start + CONTEXT_LENGTH + 1]
        logits = session.run(["logits"], make_prompt_feeds(model, chunk[:-1]))[0][0]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), chunk[1:]])
    return float(np.exp(np.concatenate(losses).mean()))


def compute_matmul_errors(model: onnx.ModelProto, ids: list[int]) -> np.ndarray:
    """Returns the relative L2 errors, with shape [matmuls, engines]."""
    matmuls = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    constants = {item.name: item for item in model.graph.initializer}
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(model)
    names = sorted({node.input[0] for node in matmuls})
    instrumented.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    results = onnxruntime.InferenceSession(instrumented.SerializeToString()).run(names, make_prompt_feeds(model, ids))
    activations, errors = dict(zip(names, results, strict=True)), []
    for node in matmuls:
        x, settings, parameters = (
            activations[node.input[0]],
            get_attributes(node),
            [constants[n] for n in node.input[1:]],
        )
        if settings["bits"] != 4 or len(parameters) != 2:
            sys.exit(f"{node.name} does not have symmetric 4-bit weights")
        packed, scales = map(onnx.numpy_helper.to_array, parameters)
        quantized = np.stack([packed & 15, packed >> 4], -1).reshape(settings["N"], -1, settings["block_size"])
        weights = ((quantized - 8.0) * scales.reshape(settings["N"], -1, 1)).reshape(settings["N"], -1)
        exact = x @ weights[:, : settings["K"]].T
        value_infos = [
            onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in (node.input[0], *node.output)
        ]
        value_infos[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, x.shape))
        graph = onnx.helper.make_graph([node], "matmul", value_infos[:1], value_infos[1:], parameters)
        single_node = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        outputs = (
            e.InferenceSession(single_node.SerializeToString()).run(None, {node.input[0]: x})[0] for e in ENGINES
        )
        errors.append([np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in outputs])
    return np.array(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "tokenizer", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    ids = Tokenizer.from_file(str(args.tokenizer)).encode(args.text.read_text(encoding="utf-8")).ids[: args.tokens]
    model = onnx.load(args.model)
    perplexities = [compute_perplexity(engine.InferenceSession(args.model), model, ids) for engine in ENGINES]
    errors = compute_matmul_errors(model, ids[:MATMUL_ROWS])
    print(f"{len(ids)} tokens, {len(errors)} matmuls\n{'engine':13}{'perplexity':>11}{'mean error':>12}{'worst':>10}")
    for engine, value, engine_errors in zip(ENGINES, perplexities, errors.T, strict=True):
        print(f"{engine.__name__:13}{value:11.3f}{engine_errors.mean():12.2e}{engine_errors.max():10.2e}")
    ratio, error_ratio = perplexities[1] / perplexities[0], (errors[:, 1] / errors[:, 0]).max()
    print(f"opweld has {ratio:.4f} times the perplexity, and at most {error_ratio:.3f} times the error of a matmul")
    sys.exit(ratio > MAX_PERPLEXITY_RATIO or bool(error_ratio > MAX_ERROR_RATIO))


if __name__ == "__main__":
    main()
