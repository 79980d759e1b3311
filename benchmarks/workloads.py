"""Each workload is a model and a seeded sequence of realistic requests."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw


@dataclass(frozen=True)
class Workload:
    model: str
    make_request: Callable  # takes a random generator and returns feeds; undeclared inputs are dropped
    count: int
    tolerance: float = 1e-4  # relative to the maximum magnitude
    skip_padding: bool = False  # opweld's option
    select_outputs: Callable = lambda _feeds, outputs: outputs
    finalize_request: Callable = lambda _path, feeds: feeds  # takes the model's path


def select_unmasked(feeds, outputs):
    return [y[feeds["attention_mask"] > 0] for y in outputs]


def make_tokens(rng, lengths):
    mask = (np.arange(max(lengths)) < np.asarray(lengths)[:, None]).astype(np.int64)
    ids = rng.integers(1000, 25000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def make_fixed(batch, length):
    return lambda rng: make_tokens(rng, [length] * batch)


def draw_lengths(rng, count, median, sigma, max_length):
    return np.clip(rng.lognormal(np.log(median), sigma, count), 4, max_length).astype(int)


def make_ragged(*distribution):
    """Log-normal lengths, padded to the longest of the batch."""
    return lambda rng: make_tokens(rng, draw_lengths(rng, *distribution))


def make_length_sorted(batch, *distribution):
    """A batch from 32 times as many texts that were sorted by length."""
    return lambda rng: make_tokens(
        rng, rng.choice(np.sort(draw_lengths(rng, 32 * batch, *distribution)).reshape(-1, batch))
    )


def make_padded(batch, length, fraction):
    """One text has the full `length`, and the others are shortened so that `fraction` of the batch is padding."""
    return lambda rng: make_tokens(
        rng, [length, *[round(length * (batch * (1 - fraction) - 1) / (batch - 1))] * (batch - 1)]
    )


def make_noise(*shape):
    """A dimension that is a list is sampled for each request."""

    def make_request(rng):
        x = rng.uniform(-1, 1, [rng.choice(d) if isinstance(d, list) else d for d in shape]).astype(np.float32)
        return dict.fromkeys(["x", "pixel_values", "input_values", "input_features"], x)

    return make_request


def make_pages(height, widths):
    """Rendered text. On noise a text detector's output is nearly zero, so any output would pass."""

    def make_request(rng):
        page = Image.new("RGB", (rng.choice(widths), height), "white")
        for top in range(20, height - 40, 45):
            words = " ".join("".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(7))
            ImageDraw.Draw(page).text((rng.integers(10, 90), top), words, "black", font_size=int(rng.integers(16, 30)))
        return {"x": np.ascontiguousarray(np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)}

    return make_request


def make_rows(count):
    return lambda rng: {"x": rng.normal(size=(count, 50)).astype(np.float32)}


def make_generation_workload(model, past, new, count, tolerance):
    """`new` tokens of SmolLM2 after about `past` cached ones. The cache is computed, as noise amplifies rounding."""
    names = [f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    empty = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))

    def make_request(rng):
        return make_tokens(rng, [new + (past and past + rng.integers(-16, 16))]) | empty

    def fill_cache(path, feeds):
        import onnxruntime  # noqa: PLC0415 (the other engines' processes import this file too)

        if not past:
            return feeds
        prompt = {name: feeds[name][:, :-new] for name in ("input_ids", "attention_mask")}
        presents = [name.replace("past_key_values", "present") for name in names]
        cache = onnxruntime.InferenceSession(path).run(presents, prompt | empty)
        return feeds | dict(zip(names, cache, strict=True)) | {"input_ids": feeds["input_ids"][:, -new:]}

    return Workload(
        model,
        make_request,
        count,
        tolerance,
        select_outputs=lambda _feeds, outputs: outputs[:1],
        finalize_request=fill_cache,
    )


def with_target(make_request, length):
    def make_request_with_target(rng):
        feeds = make_request(rng)
        return feeds | {"decoder_input_ids": rng.integers(1000, 25000, (len(next(iter(feeds.values()))), length))}

    return make_request_with_target


def make_decode_step(layers, heads):
    def make_request(rng):
        past = rng.integers(64, 192)
        names = [f"past.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
        cache = {name: rng.normal(0, 0.3, (1, heads, past, 64)).astype(np.float32) for name in names}
        mask = np.ones((1, past + 1), np.int64)
        return make_tokens(rng, [1]) | cache | {"attention_mask": mask, "position_ids": np.array([[past]])}

    return make_request


def draw_phonemes(rng):
    ids = rng.integers(4, 60, (1, rng.integers(30, 50)))
    piper = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    return piper | {
        "input_ids": ids,
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }


QUANTIZED_TOLERANCE = 0.2  # a rounding that flips in one layer flips more in the next
INT4_TOLERANCE = 0.1  # ONNX Runtime's logits with and without quantized activations differ by up to 0.05
IMAGE = make_noise(1, 3, 224, 224)

REFERENCE = {
    "embed-query": Workload("minilm", make_ragged(1, 12, 0.4, 64), 60),
    "embed-batch": Workload("minilm", make_ragged(32, 40, 0.5, 256), 2),
    "embed-int8": Workload(
        "minilm-int8", make_ragged(8, 40, 0.5, 256), 6, QUANTIZED_TOLERANCE, select_outputs=select_unmasked
    ),
    "bert-128": Workload("bert-base", make_fixed(1, 128), 5),
    "bert-512": Workload("bert-base", make_fixed(1, 512), 2),
    "rerank": Workload("reranker", make_ragged(16, 80, 0.4, 512), 2),
    "classify": Workload("distilbert-sst2", make_ragged(16, 24, 0.5, 128), 2),
    "gpt2-prefill": Workload("distilgpt2", make_fixed(1, 64), 6),
    "vit": Workload("vit-base", IMAGE, 3),
    "resnet50": Workload("resnet50", IMAGE, 10),
    "ocr-det": Workload("ppocr-det", make_pages(736, [736, 960, 1088]), 3, 1e-3),
    "ocr-rec": Workload("ppocr-rec", make_noise(6, 3, 48, [*range(320, 640, 8)]), 4, 1e-3),
    "ocr-cls": Workload("ppocr-cls", make_noise(6, 3, 48, 192), 60, 1e-3),
}

WIDE = {
    "q4-decode": make_generation_workload("smollm2-q4", 128, 1, 16, INT4_TOLERANCE),
    "q4-decode-2k": make_generation_workload("smollm2-q4", 2048, 1, 4, INT4_TOLERANCE),
    "q4-prefill": make_generation_workload("smollm2-q4", 0, 256, 2, INT4_TOLERANCE),
    "llm-prefill-1k": make_generation_workload("smollm2-f32", 0, 1024, 1, 1e-3),
    "modernbert": Workload("modernbert", make_ragged(8, 80, 0.5, 512), 1),
    "modernbert-2k": Workload("modernbert", make_fixed(1, 2048), 1),
    "swin": Workload("swin", IMAGE, 5),
    "segformer": Workload("segformer", make_noise(1, 3, 512, 512), 3),
    "mobilevit": Workload("mobilevit", make_noise(1, 3, 256, 256), 8),
    "boosted-row": Workload("lightgbm", make_rows(1), 2000),
    "boosted-10k": Workload("lightgbm", make_rows(10_000), 2),
    "forest-10k": Workload("forest", make_rows(10_000), 2),
}

FURTHER = {
    "mpnet-mean": Workload("mpnet-mean", make_ragged(8, 30, 0.5, 256), 2),
    "e5-mean": Workload("e5-mean", make_ragged(16, 30, 0.5, 256), 2),
    "roberta": Workload("roberta", make_fixed(2, 77), 3),
    "t5": Workload("t5", with_target(make_ragged(4, 60, 0.3, 256), 20), 3),
    "whisper": Workload("whisper", with_target(make_noise(1, 80, 3000), 16), 2),
    "wav2vec2": Workload("wav2vec2", make_noise(1, [32000, 41000, 48000]), 2, 1e-3),
    "dinov2": Workload("dinov2", IMAGE, 4),
    "gpt2-decode": Workload("distilgpt2-cache", make_decode_step(6, 12), 16),
    # A random cache amplifies rounding errors a hundredfold in this model, on OpenVINO too.
    "smollm2-decode": Workload("smollm2-cache", make_decode_step(30, 3), 12, 1e-3),
    "piper": Workload("piper", draw_phonemes, 3, 1e-3),
    # Its vocoder uses the phase of near-zero values, so waveforms differ between engines and ONNX Runtime settings.
    "kokoro": Workload("kokoro", draw_phonemes, 1, np.inf),
    "mobilenet": Workload("mobilenet", IMAGE, 40),
    "efficientnet": Workload("efficientnet", IMAGE, 20),
    "convnext": Workload("convnext", IMAGE, 6),
    "regnet": Workload("regnet", IMAGE, 6),
    "resnet50-x16": Workload("resnet50", make_noise(16, 3, 224, 224), 1),
    "mobilenet-x16": Workload("mobilenet", make_noise(16, 3, 224, 224), 3),
    "resnet50-qdq": Workload("resnet50-qdq", IMAGE, 20, QUANTIZED_TOLERANCE),
}

UNSEEN = {
    "unet": Workload("unet", make_noise(1, 3, 256, 256), 3),
    "unet-bilinear": Workload("unet-bilinear", make_noise(1, 3, 256, 256), 3),
    "mobilenet-v3": Workload("mobilenet-v3", IMAGE, 40),
    "densenet": Workload("densenet", IMAGE, 6),
    "shufflenet": Workload("shufflenet", IMAGE, 40),
    "yolo": Workload("yolo", make_noise(1, 3, 640, 640), 4),
    "face": Workload("face", make_noise(1, 3, 112, 112), 40),
    "autoencoder": Workload("autoencoder", make_noise(1, 3, 128, 128), 3),
    "style": Workload("style", IMAGE, 3),
    "esrgan": Workload("esrgan", make_noise(1, 3, 128, 128), 2),
    "deeplab": Workload("deeplab", make_noise(1, 3, 513, 513), 4, 1e-3),
    "detr": Workload("detr", make_noise(1, 3, 512, 512), 2),
    "deberta": Workload("deberta", make_ragged(4, 100, 0.3, 256), 3),
    "t5-encoder": Workload("t5-encoder", make_fixed(3, 100), 4),
}

PADDING = {
    **{
        f"padded-{fraction}": Workload("reranker", make_padded(16, 96, fraction / 100), 2)
        for fraction in (0, 25, 50, 75)
    },
    "rerank-sorted": Workload("reranker", make_length_sorted(16, 80, 0.4, 512), 6),
    "embed-unpadded": Workload("minilm", make_fixed(32, 48), 3),
    "embed-skip": Workload(
        "minilm", make_ragged(32, 40, 0.5, 256), 2, skip_padding=True, select_outputs=select_unmasked
    ),
    "embed-skip-sorted": Workload(
        "minilm", make_length_sorted(32, 40, 0.5, 256), 6, skip_padding=True, select_outputs=select_unmasked
    ),
}

GROUPS = {"reference": REFERENCE, "wide": WIDE, "further": FURTHER, "unseen": UNSEEN, "padding": PADDING}
