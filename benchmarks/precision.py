"""Measures what each precision costs in accuracy, beside ONNX Runtime's dynamic quantization.

    python precision.py MODELS_DIR [NAME ...] [--images FILE ...]      # every model when no NAME is given

Text encoders: the cosine between each mean-pooled embedding and the float32 one, over 400 sentences of Python's
language reference. SmolLM2: the perplexity of the same text. ViT: the number of random crops of the images whose top
class is the float32 one. The models come from make_models.py. Needs `tokenizers<1`.
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import quantization
from PIL import Image
from tokenizers import Tokenizer

import opweld
from opweld import Array

SENTENCE_COUNT, BATCH_SIZE = 400, 8
CONTEXT_COUNT, CONTEXT_LENGTH = 4, 256
CROP_COUNT, CROP_SIZE = 32, 224
PRECISIONS = ("f32", "int16", "int8")
ENCODER_TOKENIZERS = {
    "minilm": "Xenova/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "mpnet-mean": "sentence-transformers/all-mpnet-base-v2",
}
LANGUAGE_MODEL, LANGUAGE_TOKENIZER = "smollm2-f32", "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "vit-base"


def list_sentences() -> list[str]:
    """Returns the distinct sentences of the language reference's prose, in order."""
    paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    prose = [paragraph for paragraph in paragraphs if paragraph[:1].isalpha() and not re.search("[=*-]{3}", paragraph)]
    sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(" ".join(prose).split()))
    return list(dict.fromkeys(sentence for sentence in sentences if 30 <= len(sentence) <= 300))


def open_sessions(model: Path, precisions: Sequence[str], thread_count: int) -> Iterator[tuple[str, Any]]:
    """Yields a label and a session for float32, for each other precision, and for ONNX Runtime's int8."""
    for precision in dict.fromkeys(["f32", *precisions]):
        yield precision, opweld.InferenceSession(model, opweld.SessionOptions(thread_count, precision=precision))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    with tempfile.TemporaryDirectory() as directory:
        quantized_path = Path(directory) / "quantized.onnx"
        quantization.quantize_dynamic(model, quantized_path, op_types_to_quantize=["MatMul"])
        yield "onnxruntime int8", onnxruntime.InferenceSession(quantized_path, options)


def run_on_tokens(session: Any, ids: Array, mask: Array) -> Array:
    """Returns the first output. Any other input is an empty cache of SmolLM2."""
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    empty_cache = np.zeros((1, 3, 0, 64), np.float32)
    inputs = {item.name: feeds.get(item.name, empty_cache) for item in session.get_inputs()}
    return np.asarray(session.run(None, inputs)[0])


def compute_embeddings(tokenizer_name: str, session: Any) -> Array:
    """Returns a unit vector for each sentence."""
    tokenizer, sentences = Tokenizer.from_pretrained(tokenizer_name), list_sentences()
    tokenizer.enable_padding()
    sample = sentences[:: len(sentences) // SENTENCE_COUNT][:SENTENCE_COUNT]
    sample.sort(key=lambda sentence: len(tokenizer.encode(sentence)))
    pooled = []
    for start in range(0, len(sample), BATCH_SIZE):
        batch = tokenizer.encode_batch(sample[start : start + BATCH_SIZE])
        mask = np.array([item.attention_mask for item in batch])
        states = run_on_tokens(session, np.array([item.ids for item in batch]), mask).astype(np.float64)
        pooled.append((states * mask[..., None]).sum(1) if states.ndim == 3 else states)
    vectors = np.concatenate(pooled)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def describe_embeddings(actual: Array, expected: Array) -> str:
    cosines = (actual * expected).sum(1)
    return f"lowest cosine {cosines.min():.8f}, mean {cosines.mean():.8f}"


def compute_token_losses(session: Any) -> Array:
    """Returns the negative log-likelihood of each token after the first of its context."""
    tokens = Tokenizer.from_pretrained(LANGUAGE_TOKENIZER).encode(" ".join(list_sentences())).ids
    losses = []
    for ids in np.reshape(tokens[: CONTEXT_COUNT * CONTEXT_LENGTH], (CONTEXT_COUNT, 1, CONTEXT_LENGTH)):
        logits = run_on_tokens(session, ids, np.ones_like(ids))[0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[0, 1:]])
    return np.concatenate(losses)


def describe_losses(actual: Array, expected: Array) -> str:
    return f"perplexity {np.exp(actual.mean()):.3f} ({np.expm1(actual.mean() - expected.mean()):+.2%})"


def compute_class_scores(image_paths: Sequence[Path], session: Any) -> Array:
    """Returns the logits of random square crops."""
    rng, scores = np.random.default_rng(0), []
    for index in range(CROP_COUNT):
        image = Image.open(image_paths[index % len(image_paths)]).convert("RGB")
        size = min(image.size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, length - size) for length in image.size)
        crop = image.resize((CROP_SIZE, CROP_SIZE), box=(left, top, left + size, top + size))
        pixels = np.asarray(crop, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
        scores.append(session.run(None, {"pixel_values": np.ascontiguousarray(pixels)})[0])
    return np.concatenate(scores)


def describe_class_scores(actual: Array, expected: Array) -> str:
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return f"top-1 agreement {(actual.argmax(1) == expected.argmax(1)).sum()} of {len(actual)}, RMS error {error:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    all_names = [*ENCODER_TOKENIZERS, LANGUAGE_MODEL, IMAGE_MODEL]
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", choices=all_names, metavar="NAME", help=", ".join(all_names))
    parser.add_argument("--images", nargs="+", type=Path, default=[], metavar="FILE", help="photographs, for ViT")
    parser.add_argument("--precision", nargs="+", default=PRECISIONS)
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    names = args.names or all_names
    if IMAGE_MODEL in names and not args.images:
        parser.error(f"{IMAGE_MODEL} requires at least one file in --images; got none")
    measurements: dict[str, tuple[Callable[[Any], Array], Callable[[Array, Array], str]]] = {
        **{name: (partial(compute_embeddings, hub), describe_embeddings) for name, hub in ENCODER_TOKENIZERS.items()},
        LANGUAGE_MODEL: (compute_token_losses, describe_losses),
        IMAGE_MODEL: (partial(compute_class_scores, args.images), describe_class_scores),
    }
    for name in names:
        (compute, describe), outputs = measurements[name], {}
        for label, session in open_sessions(args.models / f"{name}.onnx", args.precision, args.threads):
            outputs[label] = compute(session)
            print(f"{name:14}{label:18}{describe(outputs[label], outputs['f32'])}", flush=True)


if __name__ == "__main__":
    main()
