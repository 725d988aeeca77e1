"""Builds the five real benchmark models from Hugging Face, with samples from your own files.

    pip install litert-torch==0.10.0 transformers timm pillow
    python benchmarks/real_models.py OUT --text TEXT.txt --images FOLDER --speech FOLDER

Each model needs one kind of data: a long plain text, photos, or 16 kHz mono .wav clips. Models
whose data is not given are skipped. Alternate samples go to NAME.calib.npz and NAME.eval.npz.
"""

import argparse
import wave
from pathlib import Path

import litert_torch
import numpy as np
import torch
import transformers

MAX_SAMPLES = 800
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


class Exported(torch.nn.Module):
    """A network behind a function from named inputs to named outputs."""

    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network.float().eval(), call

    def forward(self, **inputs):
        return self.call(self.network, **inputs)


def token_windows(path):
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(path.read_text("utf-8"))
    return {"input_ids": np.int32([ids[at - 128 : at] for at in range(128, len(ids), 128)])}


def sentences(path):
    lines = [line for line in path.read_text("utf-8").split(".") if line.count(" ") >= 8]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoded = tokenizer(lines, max_length=64, padding="max_length", truncation=True)
    return {name: np.int32(encoded[name]) for name in ("input_ids", "attention_mask")}


def photos(folder):
    from PIL import Image, ImageOps

    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    crops = [ImageOps.fit(Image.open(f).convert("RGB"), (224, 224)) for f in files[:MAX_SAMPLES]]
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return {"pixel_values": (np.float32(crops) / 255 - mean) / deviation}


def spectrograms(folder):
    def samples(file):
        with wave.open(str(file)) as clip:
            return np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15

    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor([*map(samples, sorted(folder.rglob("*.wav")))], sampling_rate=16000)
    return {"input_features": np.float32(features["input_features"])}


def smollm2():
    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, use_cache=False)
    return Exported(network, lambda net, input_ids: {"logits": net(input_ids).logits})


def minilm():
    def embed(net, input_ids, attention_mask):
        weights = attention_mask[..., None].float()
        tokens = net(input_ids, attention_mask).last_hidden_state
        mean = (tokens * weights).sum(dim=1) / weights.sum(dim=1)
        return {"embedding": torch.nn.functional.normalize(mean, dim=-1)}

    return Exported(transformers.AutoModel.from_pretrained(MINILM), embed)


def classifier(network, logits_of):
    def classify(net, pixel_values):
        return {"logits": logits_of(net(pixel_values.movedim(3, 1)))}

    return Exported(network, classify)


def resnet50():
    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return classifier(network, lambda output: output.logits)


def from_timm(name):
    import timm

    return classifier(timm.create_model(name, pretrained=True), lambda output: output)


def mobilenet_v3():
    return from_timm("mobilenetv3_small_100.lamb_in1k")


def efficientnet_b0():
    return from_timm("efficientnet_b0.ra_in1k")


def whisper_tiny_encoder():
    network = transformers.AutoModel.from_pretrained(WHISPER).encoder
    return Exported(network, lambda net, input_features: {"hidden": net(input_features)[0]})


# Each model, the option that names its data, and the reader of that data.
MODELS = [
    (smollm2, "text", token_windows),
    (minilm, "text", sentences),
    (resnet50, "images", photos),
    (mobilenet_v3, "images", photos),
    (efficientnet_b0, "images", photos),
    (whisper_tiny_encoder, "speech", spectrograms),
]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    for kind in ("text", "images", "speech"):
        parser.add_argument(f"--{kind}", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for make, kind, read in MODELS:
        stem, source = arguments.out / make.__name__, getattr(arguments, kind)
        if source is None or stem.with_suffix(".tflite").exists():
            continue
        data = read(source)
        order = np.random.default_rng(0).permutation(len(next(iter(data.values()))))[:MAX_SAMPLES]
        for split, picked in (("calib", order[::2]), ("eval", order[1::2])):
            np.savez(f"{stem}.{split}.npz", **{k: v[picked, None] for k, v in data.items()})
        example = {name: torch.from_numpy(values[:1]) for name, values in data.items()}
        with torch.no_grad():
            litert_torch.convert(make().eval(), sample_kwargs=example).export(f"{stem}.tflite")


if __name__ == "__main__":
    main()
