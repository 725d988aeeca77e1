"""Small transformers with the traits of trained ones, such as a few very large channels."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
from builder import Graph, fb
from litert_lm_builder import litertlm_builder as lm
from litert_lm_builder.runtime.proto import llm_metadata_pb2
from signal_helpers import add, mul

WIDTH, HEAD, TOKENS, VOCABULARY, CAPACITY = 128, 32, 17, 256, 32


def floats(values):
    return np.asarray(values, np.float32)


def norm(g, x, gains=None):
    shape = [*g.shape(x)[:-1], 1]
    power = g.op("MEAN", [mul(g, x, x), [len(shape) - 1]], shape, fb.ReducerOptionsT(True))
    x = mul(g, x, g.op("RSQRT", [add(g, power, floats([1e-6]))]))
    return x if gains is None else mul(g, x, floats(gains))


def matmul(g, a, b, adj_y=False):
    shape = [*g.shape(a)[:-1], g.shape(b)[-2 if adj_y else -1]]
    return g.op("BATCH_MATMUL", [a, b], shape, fb.BatchMatMulOptionsT(adjY=adj_y))


def transposed(g, x, order):
    return g.op("TRANSPOSE", [x, order], [g.shape(x)[axis] for axis in order])


def attention(g, x, values="plain"):
    """`values` are "plain", "grouped", "transposed", "biased", or "exposed" as an output."""
    count, kept = WIDTH // HEAD, []

    def heads(name, number=count, bias=None):
        y = g.dense(x, g.weights(number * HEAD, WIDTH), bias, name=name)
        return transposed(g, g.reshape(y, [TOKENS, number, HEAD]), [1, 0, 2])

    scores = mul(g, matmul(g, heads("query"), heads("key"), adj_y=True), floats([HEAD**-0.5]))
    mask = floats(np.where(np.tri(TOKENS), 0, -1e9))
    shares = g.op("SOFTMAX", [add(g, scores, mask)], options=fb.SoftmaxOptionsT(1))
    bias = g.weights(WIDTH) if values == "biased" else None
    v = heads("value", 2 if values == "grouped" else count, bias)
    if values == "grouped":
        wide = [2, count // 2, TOKENS, HEAD]
        v = g.op("BROADCAST_TO", [g.reshape(v, [2, 1, TOKENS, HEAD]), wide], wide, version=2)
        v = g.reshape(v, [count, TOKENS, HEAD])
    kept += [v] * (values == "exposed")
    v = transposed(g, v, [0, 2, 1]) if values == "transposed" else v
    mixed = transposed(g, matmul(g, shares, v, adj_y=values == "transposed"), [1, 0, 2])
    return g.dense(g.reshape(mixed, [1, TOKENS, WIDTH]), g.weights(WIDTH, WIDTH), name="out"), kept


def loud(g, count, size):
    """Ones, but for two channels of this size."""
    sizes = np.ones(count)
    sizes[g.rng.choice(count, 2, replace=False)] = size
    return floats(sizes)


def language_model(values="plain", stream=20, hidden=1, last=1, common=0, tied=True):
    """Two channels are large: `stream` times in the embeddings, `hidden` times inside the gated
    layer, and `last` times ahead of the head. The rows of an untied head share a `common` one."""
    g = Graph()
    sizes = loud(g, WIDTH, stream)
    table = g.constant(g.weights(VOCABULARY, WIDTH) * 4)
    x = g.op("GATHER", [table, g.input([1, TOKENS], "ids", "int32")], [1, TOKENS, WIDTH])
    x = add(g, x, (sizes - 1) * np.float32(0.4))
    y, kept = attention(g, norm(g, x), values)
    n, inner = norm(g, x := add(g, x, y)), loud(g, 2 * WIDTH, hidden)
    gate = g.op("LOGISTIC", [g.dense(n, g.weights(2 * WIDTH, WIDTH), name="gate")])
    up = g.dense(n, g.weights(2 * WIDTH, WIDTH) * inner[:, None], name="up")
    x = add(g, x, g.dense(mul(g, gate, up), g.weights(WIDTH, 2 * WIDTH) / inner, name="down"))
    gains = loud(g, WIDTH, last)
    head = table if tied else g.weights(VOCABULARY, WIDTH) / gains + common * g.weights(1, WIDTH)
    return g.outputs(g.dense(norm(g, x, gains), head, name="logits"), *kept).bytes()


def successor_weights(g):
    """(table, head) of a model that expects each token to be followed by the next number."""
    table = g.weights(VOCABULARY, WIDTH)
    return table, 3 * np.roll(table, 1, axis=0)


def counting_model():
    g = Graph()
    table, head = successor_weights(g)
    x = g.op("GATHER", [table, g.input([1, TOKENS], "ids", "int32")], [1, TOKENS, WIDTH])
    x = add(g, x, mul(g, attention(g, norm(g, x))[0], floats([0.01])))
    return g.outputs(g.dense(norm(g, x), head, name="logits")).bytes()


def counting_decoder(has_table=True):
    """With prefill and decode signatures, as litert-torch names their inputs."""
    first = Graph()
    arrays = (*successor_weights(first), first.weights(WIDTH, WIDTH))
    buffers = [first.buffer(array) for array in arrays]
    for g, key, count in ((first, "prefill_8", 8), (Graph(first), "decode", 1)):
        table, head, keys = (
            g.tensor(a.shape, buffer=b) for a, b in zip(arrays, buffers, strict=True)
        )
        if has_table:
            x = g.op("GATHER", [table, g.input([1, count], "tokens", "int32")], [1, count, WIDTH])
        else:
            x = g.input([1, count, WIDTH], "embeddings")
        start = g.op(
            "SLICE", [g.input([count], "input_pos", "int32"), [0], [1]], [1], dtype="int32"
        )
        place = g.op(
            "CONCATENATION", [[0], start, [0]], [3], fb.ConcatenationOptionsT(0), dtype="int32"
        )
        mask, cache = (
            g.input([1, count, CAPACITY], "mask"),
            g.input([1, CAPACITY, WIDTH], "kv_cache_0"),
        )
        new = g.dense(n := norm(g, x), keys)
        cache = g.op("DYNAMIC_UPDATE_SLICE", [cache, new, place], name="kv_cache_0")
        scores = add(g, matmul(g, n, cache, adj_y=True), mask)
        mixed = matmul(g, g.op("SOFTMAX", [scores], options=fb.SoftmaxOptionsT(0.05)), cache)
        logits = (
            []
            if count > 1
            else [g.dense(norm(g, add(g, x, mul(g, mixed, floats([0.01])))), head, name="logits")]
        )
        g.outputs(cache, *logits, signature=key)
    return first.bytes()


def counting_embedder():
    g = Graph()
    table, ids = successor_weights(g)[0], g.input([1, 1], "token_ids", "int32")
    return g.outputs(g.op("GATHER", [table, ids], [1, 1, WIDTH], name="embeddings")).bytes()


def word_tokenizer(extra=()):
    """With a token for each of a few words, numbered from 200. The `extra` ones
    are numbered from 0."""
    vocabulary = {word: 200 + at for at, word in enumerate(["start", "user", "end", "model", "?"])}
    vocabulary |= {word: at for at, word in enumerate(extra)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }


def chat_container(models, jinja=None, words=()):
    tokenizer = word_tokenizer(words)
    metadata = llm_metadata_pb2.LlmMetadata(start_token={"token_str": "start"})
    if jinja:
        metadata.jinja_prompt_template = jinja
    else:
        templates = metadata.prompt_templates
        templates.user.prefix, templates.user.suffix, templates.model.prefix = (
            "user ",
            " end ",
            "model",
        )
    builder, output = lm.LitertLmFileBuilder(), io.BytesIO()
    builder.add_system_metadata(lm.Metadata("author", "tests", lm.DType.STRING))
    with tempfile.TemporaryDirectory() as folder:

        def file(name, content):
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        builder.add_llm_metadata(file("metadata.pb", metadata.SerializeToString()))
        builder.add_hf_tokenizer(file("tokenizer.json", json.dumps(tokenizer).encode()))
        for kind, model in models.items():
            builder.add_tflite_model(file(kind, model), lm.TfLiteModelType(kind))
        builder.build(output)
    return output.getvalue()
