"""Builds and reads containers with litert-lm-builder, and makes small language models for them."""

import io
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as fb
from builder import Graph, serialize
from litert_lm_builder import litertlm_builder as lm
from litert_lm_builder import litertlm_peek as peek
from runtimes import unpack

DECODER, EMBEDDER, VISION = "tf_lite_prefill_decode", "tf_lite_embedder", "tf_lite_vision_encoder"
MODEL, TOKENIZER, WEIGHTS = 3, 4, 7
WIDTH, CACHE, PREFILL = 64, 256, 4


def container(models, weights=None, is_for_engine=False):
    """`models` and `weights` map section types to bytes. A tokenizer sits after the first."""
    builder = lm.LitertLmFileBuilder()
    builder.add_system_metadata(lm.Metadata("author", "tests", lm.DType.STRING))
    with tempfile.TemporaryDirectory() as folder:

        def file(name, content):
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        if is_for_engine:
            builder.add_llm_metadata(file("metadata.pb", b"\x28\x01"))
        for number, (kind, model) in enumerate(models.items()):
            builder.add_tflite_model(file(kind, model), lm.TfLiteModelType(kind))
            if kind in (weights or {}):
                builder.add_tflite_weights(
                    file(f"{kind}.bin", weights[kind]), lm.TfLiteModelType(kind)
                )
            if number == 0:
                builder.add_sentencepiece_tokenizer(file("tokenizer", bytes(range(256)) * 70))
        output = io.BytesIO()
        builder.build(output)
    return output.getvalue()


def sections(content):
    """The bytes of each section by (kind, model type), as the builder's own reader finds them."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.litertlm")).write_bytes(content)
        listed = peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        peek.peek_litertlm_file(str(path), None, io.StringIO())
    found = [listed.Objects(index) for index in range(listed.ObjectsLength())]
    assert all(section.BeginOffset() % 16384 == 0 for section in found)
    assert found[-1].EndOffset() == len(content)
    return {
        (s.DataType(), peek.get_model_type(s)): content[s.BeginOffset() : s.EndOffset()]
        for s in found
    }


def decoder(cache_in="kv_cache_k_0", cache_out="kv_cache_k_0"):
    """Prefill and decode signatures that share their weights, write a cache and read it."""
    first = Graph()
    arrays = first.weights(WIDTH, WIDTH), first.weights(WIDTH, CACHE)
    buffers = [first.buffer(array) for array in arrays]
    for g, key, tokens in ((first, "prefill", PREFILL), (Graph(first), "decode", 1)):
        keys, head = (g.tensor(a.shape, buffer=b) for a, b in zip(arrays, buffers, strict=True))
        x, cache = g.input([tokens, WIDTH], "x"), g.input([CACHE, WIDTH], cache_in)
        position = g.input([2], "position", "int32")
        cache = g.op("DYNAMIC_UPDATE_SLICE", [cache, g.dense(x, keys), position], name=cache_out)
        scores = g.op(
            "BATCH_MATMUL", [x, cache], [tokens, CACHE], fb.BatchMatMulOptionsT(adjY=True)
        )
        g.outputs(cache, g.dense(scores, head, name="logits"), signature=key)
    return first.bytes()


def drive(recorder, cache_in="kv_cache_k_0", cache_out="kv_cache_k_0", steps=6):
    """One prompt. Decode steps are louder, so the signatures see different ranges."""
    rng, cache = np.random.default_rng(1), recorder.zeros("prefill")[cache_in]
    calls = [("prefill", PREFILL, 0, 1), *(("decode", 1, PREFILL + i, 3) for i in range(steps))]
    for key, tokens, position, gain in calls:
        x = gain * rng.standard_normal((tokens, WIDTH))
        cache = recorder.run(key, {"x": x, cache_in: cache, "position": [position, 0]})[cache_out]
    return recorder


def embedder(signature="embedder"):
    g = Graph(seed=2)
    ids = g.input([4], "ids", "int32")
    rows = g.op("EMBEDDING_LOOKUP", [ids, g.weights(256, WIDTH)], [4, WIDTH], name="rows")
    return g.outputs(rows, signature=signature).bytes()


def encoder(signature="serving_default", seed=3):
    g = Graph(seed=seed)
    features = g.dense(g.input([1, WIDTH], "image"), g.weights(WIDTH, WIDTH), name="features")
    return g.outputs(features, signature=signature).bytes()


def externalized(model, group, packing="unpacked"):
    """(model, weights), laid out as LiteRT's externalizing tool does it."""
    unpacked, weights, offsets = unpack(model), bytearray(), {}
    unpacked.externalBufferGroups = [fb.ExternalBufferGroupT(name) for name in ("", group)]
    unpacked.externalBuffers = []
    for tensor in (t for graph in unpacked.subgraphs for t in graph.tensors):
        if (data := unpacked.buffers[tensor.buffer].data) is None or len(tensor.shape) < 2:
            continue
        if tensor.buffer not in offsets:
            offsets[tensor.buffer] = len(weights)
            weights += bytes(data) + bytes(-len(data) % 64)
        number = 1 << 31 | len(unpacked.externalBuffers)
        place = offsets[tensor.buffer], len(data)
        unpacked.externalBuffers.append(fb.ExternalBufferT(number, 1, *place, packing))
        tensor.buffer, tensor.externalBuffer = 0, number
    for buffer in offsets:
        unpacked.buffers[buffer].data = None
    return serialize(unpacked), bytes(weights)
