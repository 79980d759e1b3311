"""Times real libraries end to end, on ONNX Runtime and routed to opweld, and checks that their results agree.

    python benchmarks/libraries.py [WORD ...] [--rounds N]      # WORDs pick cases by name

It needs the packages of the tox environment `ecosystem`. Exported models are kept in ~/.cache/opweld-libraries.
"""

# ruff: noqa: PLC0415 (each case imports only its own library)

import argparse
import contextlib
import functools
import os
import pydoc_data.topics
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import opweld

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ANONYMIZED_TELEMETRY="False", TOKENIZERS_PARALLELISM="false")

CACHE = Path.home() / ".cache/opweld-libraries"
MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO, KOKORO_VOICE = "onnx-community/Kokoro-82M-v1.0-ONNX", "af_heart.bin"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPEECH_TEXT = "The harbour opened late after the storm, and every boat waited for the cranes."
TEST_SENTENCES, BENCHMARK_SENTENCES = 24, 320  # sentences in a test, and in the benchmark
NEW_TOKENS = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
RUN_METHODS = ("run", "run_with_iobinding")


def sample_sentences(count):
    """Returns prose of mixed length, from the language reference that ships with Python."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    unique = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z][^.*>=|]{10,500}\.", text))
    return np.random.default_rng(0).choice(list(unique), count, replace=False).tolist()


def download_file(repo, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repo, file)


def export_cached(repo, export):
    """Returns the cache directory of `export(repo)`, which runs only on a cache miss."""
    if not (directory := CACHE / repo).exists():
        export(repo).save_pretrained(str(partial := directory.with_name(f"{directory.name}.partial")))
        partial.rename(directory)
    return str(directory)


def load_sentence_model(kind, repo):
    import sentence_transformers

    load = functools.partial(getattr(sentence_transformers, kind), backend="onnx")
    return load(export_cached(repo, load), model_kwargs={"provider": "CPUExecutionProvider"})


def prepare_encode(count):
    model = load_sentence_model("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2")
    return functools.partial(model.encode, sample_sentences(count))


def prepare_rerank(count):
    model, texts = load_sentence_model("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2"), sample_sentences(count)
    return functools.partial(model.predict, [("When is an exception raised?", text) for text in texts])


def mend_optimum():
    """optimum-onnx 0.1 keeps partial functions in classes, where Python 3.14 binds them as methods."""
    from optimum.exporters.onnx import model_configs

    for config in vars(model_configs).values():
        if isinstance(config, type) and isinstance(
            config_class := vars(config).get("NORMALIZED_CONFIG_CLASS"), functools.partial
        ):
            config.NORMALIZED_CONFIG_CLASS = staticmethod(config_class)


def load_optimum_model(kind, repo, binding):
    import optimum.onnxruntime
    import transformers

    mend_optimum()
    load = getattr(optimum.onnxruntime, f"ORTModelFor{kind}").from_pretrained
    directory = export_cached(repo, functools.partial(load, export=True))
    preprocessor = transformers.AutoProcessor.from_pretrained(repo)
    return load(directory, use_io_binding=binding), functools.partial(preprocessor, return_tensors="pt")


def prepare_classify(count, binding):
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenize = load_optimum_model("SequenceClassification", repo, binding)
    texts = sample_sentences(count // 8)
    return lambda: np.asarray(model(**tokenize(texts, padding=True)).logits)


def prepare_generate(kind, repo, prompt, _count, binding):
    model, tokenize = load_optimum_model(kind, repo, binding)
    return lambda: model.generate(**tokenize(prompt), **NEW_TOKENS, pad_token_id=0).numpy()


def prepare_transcribe(_count, binding):
    model, preprocess = load_optimum_model("SpeechSeq2Seq", "openai/whisper-tiny", binding)
    audio = load_speech()
    return lambda: model.generate(**preprocess(audio, sampling_rate=16000), language="en").numpy()


def prepare_chroma(count):
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    class LocalEmbedder(ONNXMiniLM_L6_V2):
        """Chroma's default embedder, with the hub's copy of its model."""

        DOWNLOAD_PATH = CACHE / "chroma"

        def _download_model_if_not_exists(self):
            if not (directory := self.DOWNLOAD_PATH / self.EXTRACTED_FOLDER_NAME).exists():
                files = [download_file(MINILM, file) for file in ("onnx/model.onnx", "tokenizer.json")]
                directory.mkdir(parents=True)
                for file in files:
                    shutil.copy(file, directory)

    embed, texts = LocalEmbedder(), sample_sentences(count // 8)
    embed(texts[:1])  # the first call creates its session
    return lambda: np.array(embed(texts))


@functools.cache
def _register_with_fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    return TextEmbedding


def load_fastembed_model():
    return _register_with_fastembed()(MINILM, cache_dir=str(CACHE / "fastembed"))


def prepare_fastembed(count):
    model, texts = load_fastembed_model(), sample_sentences(count)
    return lambda: np.array([*model.embed(texts, batch_size=32)])


def prepare_piper(_count):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(download_file("rhasspy/piper-voices", PIPER_VOICE + suffix) for suffix in ("", ".json")))
    noiseless = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SPEECH_TEXT, noiseless)])


def load_speech():
    """Returns a synthesized sentence at 16 kHz."""
    if not (path := CACHE / "speech.npy").exists():
        audio = prepare_piper(1)()
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio))
    return np.load(path).astype(np.float32)


class NoVoiceError(Exception):
    pass


def prepare_kokoro(_count):
    from kokoro_onnx import Kokoro

    # With a random voice the model outputs noise, which differs between implementations.
    if not (voice := CACHE / KOKORO_VOICE).exists():
        try:
            voice = download_file(KOKORO, f"voices/{KOKORO_VOICE}")
        except OSError as error:
            raise NoVoiceError(f"the hub gave no {KOKORO_VOICE}; put one in {CACHE}") from error
    CACHE.mkdir(parents=True, exist_ok=True)
    np.savez(CACHE / "voices.npz", voice=np.fromfile(voice, np.float32).reshape(-1, 1, 256))
    model = Kokoro(download_file(KOKORO, "onnx/model.onnx"), str(CACHE / "voices.npz"))
    return lambda: model.create(SPEECH_TEXT, "voice", trim=False)[0]


def prepare_vad(count):
    from faster_whisper import vad

    audio = np.tile(np.pad(load_speech(), 20000), count // 8)
    vad.get_vad_model.cache_clear()
    model = vad.get_vad_model()
    return lambda: model(audio[: len(audio) // 512 * 512].copy())


def render_text(lines):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (1000, 60 * len(lines) + 60), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((40, 40 + 60 * index), line, "black", ImageFont.load_default(30))
    return np.asarray(image)


def create_ocr():
    from rapidocr import RapidOCR

    engine = RapidOCR()
    return lambda image: list(engine(image).txts)


def prepare_ocr(_count):
    return functools.partial(create_ocr(), render_text([line[:55] for line in sample_sentences(12)]))


def is_close(actual, expected, tolerance=1e-4):
    return (
        np.shape(actual) == np.shape(expected) and np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
    )


def has_similar_spectrum(actual, expected):
    """Compares magnitude spectra: Kokoro uses the phase of bins that hold only rounding noise, so waveforms differ."""
    spectra = [
        np.abs(np.fft.rfft(x[: len(x) // 512 * 512].reshape(-1, 512) * np.hanning(512))) for x in (actual, expected)
    ]
    return len(actual) == len(expected) and np.linalg.norm(spectra[0] - spectra[1]) <= 0.1 * np.linalg.norm(spectra[1])


@dataclass
class Case:
    create: Callable  # takes a sentence count, and returns the function to time
    matches: Callable = is_close
    options: opweld.SessionOptions = field(default_factory=opweld.SessionOptions)


UNPADDED = opweld.SessionOptions(skip_padding=True)
OPTIMUM = {
    "classification": (prepare_classify, is_close),
    "Whisper": (prepare_transcribe, np.array_equal),
    "T5": (
        functools.partial(
            prepare_generate, "Seq2SeqLM", "google-t5/t5-small", f"translate English to German: {SPEECH_TEXT}"
        ),
        np.array_equal,
    ),
    "GPT-2": (functools.partial(prepare_generate, "CausalLM", "distilbert/distilgpt2", SPEECH_TEXT), np.array_equal),
}
CASES = {
    "sentence-transformers encode": Case(prepare_encode),
    "sentence-transformers cross-encoder": Case(prepare_rerank),
    **{
        f"optimum {name}{', IO binding' * binding}": Case(functools.partial(create, binding=binding), matches)
        for name, (create, matches) in OPTIMUM.items()
        for binding in (False, True)
    },
    "Chroma": Case(prepare_chroma),
    "Chroma, skip_padding": Case(prepare_chroma, options=UNPADDED),
    "fastembed": Case(prepare_fastembed),
    "fastembed, skip_padding": Case(prepare_fastembed, options=UNPADDED),
    "piper": Case(prepare_piper, functools.partial(is_close, tolerance=1e-3)),
    "kokoro-onnx": Case(prepare_kokoro, has_similar_spectrum),
    "faster-whisper VAD": Case(prepare_vad),
    "RapidOCR": Case(prepare_ocr, np.array_equal),
}


@contextlib.contextmanager
def record_request_times():
    """Yields a list of the seconds that each request to a session takes."""
    import onnxruntime

    from opweld_tools.routing.sessions import RoutedSession

    seconds = []

    def wrap_with_timer(method):
        def call_method(*arguments, **keywords):
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            seconds.append(time.perf_counter() - start)
            return result

        return call_method

    with contextlib.ExitStack() as patches:
        for owner, name in (RoutedSession, "run"), *((onnxruntime.InferenceSession, name) for name in RUN_METHODS):
            patches.enter_context(mock.patch.object(owner, name, wrap_with_timer(getattr(owner, name))))
        yield seconds


def measure_case(name, case, rounds):
    baseline = case.create(BENCHMARK_SENTENCES)
    with opweld.replace_onnxruntime(case.options) as route:
        routed = case.create(BENCHMARK_SENTENCES)
        first = routed()  # some libraries create their sessions on the first call
    assert route.decisions, "no session was routed"
    same, times = case.matches(first, baseline()), {baseline: [], routed: []}
    for _ in range(rounds):
        for function, samples in times.items():
            time.sleep(0.2)  # lets the other engine's threads stop spinning
            with record_request_times() as requests:
                start = time.perf_counter()
                function()
                samples.append((time.perf_counter() - start, sum(requests)))
    (before, engine_before), (after, engine_after) = (np.median(samples, axis=0) * 1e3 for samples in times.values())
    print(
        f"{name}: {before:.0f} ms, routed {after:.0f} ms, {before / after:.2f}x;",
        f"engine {engine_before:.0f} and {engine_after:.0f} ms, {engine_before / engine_after:.2f}x; same: {same}",
        *(f"(on ONNX Runtime: {item.reason})" for item in route.decisions if item.engine != "opweld"),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, case in CASES.items():
        if not arguments.words or any(word in name for word in arguments.words):
            try:
                measure_case(name, case, arguments.rounds)
            except NoVoiceError as error:
                print(f"{name}: {error}")


if __name__ == "__main__":
    main()
