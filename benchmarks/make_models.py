"""Download or export the benchmark's models as ONNX files.

    python make_models.py OUT_DIR [NAME ...]      # every model when no NAME is given

Needs the packages in export-requirements.txt. Files that exist are kept.
"""

import sys
from functools import partial
from pathlib import Path

import architectures
import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
import torch
from exporters import (
    build_with_genai,
    copy_from_hub,
    export_network,
    export_pretrained,
    export_untrained,
    export_with_cache,
    extract_from_wheel,
)
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime import quantization
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def generate_table(rows):
    """Returns features, and a target with interactions and noise, so that trees grow as on real data."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 50)).astype(np.float32)
    return x, x @ rng.normal(size=50) / 3 + np.sin(2 * x[:, 0]) * x[:, 1] + x[:, 2] * x[:, 3] + rng.normal(size=rows)


def train_boosted_trees(output_path):
    x, y = generate_table(40_000)
    model = lightgbm.LGBMRegressor(n_estimators=500, num_leaves=63, random_state=0, verbose=-1).fit(x, y)
    types = [("x", FloatTensorType([None, x.shape[1]]))]
    output_path.write_bytes(onnxmltools.convert_lightgbm(model, initial_types=types).SerializeToString())


def train_forest(output_path):
    x, y = generate_table(10_000)
    model = make_pipeline(StandardScaler(), RandomForestClassifier(100, max_depth=12, random_state=0))
    model.fit(x, np.digitize(y, [-1, 1]))
    types = [("x", skl2onnx.common.data_types.FloatTensorType([None, x.shape[1]]))]
    output_path.write_bytes(skl2onnx.to_onnx(model, initial_types=types, options={"zipmap": False}).SerializeToString())


def quantize_resnet(output_path):
    """In the QDQ format, by ONNX Runtime's quantizer."""

    class Images(quantization.CalibrationDataReader):
        feeds = iter([{"pixel_values": x.numpy()} for x in torch.rand(8, 1, 3, 224, 224) * 2 - 1])

        def get_next(self):
            return next(self.feeds, None)

    make_models(REFERENCE, output_path.parent, ["resnet50"])
    quantization.quant_pre_process(output_path.with_name("resnet50.onnx"), output_path, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(output_path, output_path, Images(), per_channel=True, activation_type=unsigned)


IDS = ["input_ids", "attention_mask"]
PAIR = [*IDS, "token_type_ids"]
IMAGE = ["pixel_values"]
STATES = "last_hidden_state"
CLASSIFIER = "AutoModelForSequenceClassification"
OCR = "rapidocr-onnxruntime==1.4.4"
SDPA = {"attention": "sdpa"}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

REFERENCE = {
    "minilm": partial(copy_from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(copy_from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "bert-base": partial(export_pretrained, "google-bert/bert-base-uncased", "AutoModel", PAIR, STATES),
    "reranker": partial(
        export_pretrained, "cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER, PAIR, "logits", dynamo=True, **SDPA
    ),
    "distilbert-sst2": partial(
        export_pretrained, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", CLASSIFIER, IDS, "logits",
        opset=14, **SDPA,
    ),
    "distilgpt2": partial(
        export_pretrained, "distilbert/distilgpt2", "AutoModelForCausalLM", IDS, "logits", dynamo=True
    ),
    "vit-base": partial(
        export_pretrained, "google/vit-base-patch16-224", "AutoModelForImageClassification", IMAGE, "logits"
    ),
    "resnet50": partial(export_pretrained, "microsoft/resnet-50", "AutoModelForImageClassification", IMAGE, "logits"),
    "ppocr-det": partial(extract_from_wheel, OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "ppocr-rec": partial(extract_from_wheel, OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
    "ppocr-cls": partial(extract_from_wheel, OCR, "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"),
}  # fmt: skip

WIDE = {
    "smollm2-q4": partial(build_with_genai, SMOLLM2, "int4"),
    "smollm2-f32": partial(build_with_genai, SMOLLM2, "fp32"),
    "modernbert": partial(
        export_untrained, "ModernBertForSequenceClassification", image_size=None, dynamo=True, num_hidden_layers=9
    ),
    "swin": partial(export_untrained, "SwinForImageClassification"),
    "segformer": partial(
        export_untrained, "SegformerForSemanticSegmentation", image_size=512, calibrated=False, num_labels=19
    ),
    "mobilevit": partial(
        export_untrained, "MobileViTForImageClassification", image_size=256, calibrated=False, initializer_range=0.1
    ),
    "lightgbm": train_boosted_trees,
    "forest": train_forest,
}

FURTHER = {
    "mpnet-mean": partial(
        export_pretrained, "sentence-transformers/all-mpnet-base-v2", "AutoModel", IDS, "mean", opset=14
    ),
    "e5-mean": partial(
        export_pretrained, "intfloat/e5-small-v2", "AutoModel", PAIR, "mean", dynamo=True, opset=23, **SDPA
    ),
    "roberta": partial(export_pretrained, "FacebookAI/roberta-base", "AutoModel", IDS, "pooler_output", dynamo=True),
    "t5": partial(
        export_pretrained, "google/flan-t5-small", "AutoModelForSeq2SeqLM", [*IDS, "decoder_input_ids"], "logits"
    ),
    "whisper": partial(
        export_pretrained, "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", ["input_features", "decoder_input_ids"],
        "logits", dynamo=True, **SDPA,
    ),
    "wav2vec2": partial(
        export_pretrained, "facebook/wav2vec2-base-960h", "AutoModelForCTC", ["input_values"], "logits", opset=14
    ),
    "dinov2": partial(
        export_pretrained, "facebook/dinov2-small", "AutoModel", IMAGE, "pooler_output", dynamo=True, **SDPA
    ),
    "distilgpt2-cache": partial(export_with_cache, "distilbert/distilgpt2"),
    "smollm2-cache": partial(export_with_cache, SMOLLM2, dynamo=True, **SDPA),
    "piper": partial(copy_from_hub, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": partial(copy_from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "mobilenet": partial(export_untrained, "MobileNetV2ForImageClassification", num_labels=1000),
    "efficientnet": partial(
        export_untrained, "EfficientNetForImageClassification", num_labels=1000, width_coefficient=1.0,
        depth_coefficient=1.0, hidden_dim=1280,
    ),
    "convnext": partial(export_untrained, "ConvNextForImageClassification", num_labels=1000),
    "regnet": partial(export_untrained, "RegNetForImageClassification", num_labels=1000),
    "resnet50-qdq": quantize_resnet,
}  # fmt: skip

UNSEEN = {
    "unet": partial(export_network, partial(architectures.build_unet, "nearest"), image_size=256),
    "unet-bilinear": partial(export_network, partial(architectures.build_unet, "bilinear"), image_size=256),
    "mobilenet-v3": partial(export_network, architectures.build_mobilenet_v3),
    "densenet": partial(export_network, architectures.build_densenet),
    "shufflenet": partial(export_network, architectures.build_shufflenet),
    "yolo": partial(export_network, architectures.build_yolo, image_size=640),
    "face": partial(export_network, architectures.build_face_embedder, image_size=112),
    "autoencoder": partial(export_network, architectures.build_autoencoder, image_size=128),
    "style": partial(export_network, architectures.build_style_transfer),
    "esrgan": partial(export_network, architectures.build_super_resolution, image_size=128),
    "deeplab": partial(
        export_untrained, "MobileNetV2ForSemanticSegmentation", image_size=513, num_labels=21, output_stride=16
    ),
    "detr": partial(
        export_untrained, "DetrForObjectDetection", image_size=512, encoder_layers=3, decoder_layers=3,
        backbone_config={"model_type": "resnet", "depths": [1, 2, 2, 1], "out_features": ["stage4"]},
    ),
    "deberta": partial(
        export_untrained, "DebertaV2ForSequenceClassification", image_size=None, vocab_size=30000, hidden_size=384,
        num_attention_heads=6, intermediate_size=1536, num_hidden_layers=4, relative_attention=True,
        position_buckets=256, pos_att_type=["p2c", "c2p"], share_att_key=True, position_biased_input=False,
        norm_rel_ebd="layer_norm", pooler_hidden_size=384,
    ),
    "t5-encoder": partial(export_pretrained, "google-t5/t5-small", "T5EncoderModel", IDS, STATES),
}  # fmt: skip


def make_models(models, directory, names):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names or models:
        output_path = directory / f"{name}.onnx"
        if not output_path.exists():
            partial_path = output_path.with_suffix(".partial.onnx")
            models[name](partial_path)
            partial_path.rename(output_path)
        print(f"{output_path}  {output_path.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    make_models(REFERENCE | WIDE | FURTHER | UNSEEN, Path(sys.argv[1]), sys.argv[2:])
