"""One small decoder in each of litert-torch's layouts, and the same in NumPy."""

import numpy as np
from builder import Graph, fb
from containers import DECODER, EMBEDDER
from signal_helpers import add, mul
from transformer_models import chat_container, floats, matmul, norm, transposed

WIDTH, VOCABULARY, PREFILL, BLOCKS = 64, 256, 16, 3
WORDS = [f"w{number}" for number in range(200)]
LAYOUTS = ("plain", "embedder", "split", "window")
WINDOW = 64  # Longer than a passage, so it changes no value.

_g = Graph(seed=5)
TABLE = _g.weights(VOCABULARY, WIDTH) * 8
HEAD = 0.1 * np.roll(TABLE, 1, axis=0)
MATRICES = [{name: _g.weights(WIDTH, WIDTH) / 2 for name in "qkvo"} for _ in range(BLOCKS)]
RATES = floats(np.geomspace(1, 0.01, WIDTH))


def logits_of(tokens):
    """For each position of one sequence."""

    def normed(x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)

    x = TABLE[tokens] + np.sin(np.arange(len(tokens))[:, None] * RATES) / 4
    for block in MATRICES:
        q, k, v = (normed(x) @ block[name].T for name in "qkv")
        shares = np.exp(q @ k.T) * np.tri(len(x))
        x = x + shares / shares.sum(-1, keepdims=True) @ v @ block["o"].T
    return normed(x) @ HEAD.T


def _waves(g, positions, count, name=None):
    angles = mul(g, g.reshape(g.op("CAST", [positions]), [1, count, 1]), RATES)
    g.graph.tensors[angles].shape = [1, count, WIDTH]
    return g.op("SIN", [angles], name=name)


def _joined(g, parts, axis, dtype="float32"):
    shape = g.shape(parts[0])
    shape[axis] = sum(g.shape(part)[axis] for part in parts)
    return g.op("CONCATENATION", parts, shape, fb.ConcatenationOptionsT(axis), dtype=dtype)


def decoder(layout, capacity):
    first, buffers = Graph(), {}
    for g, key, count in ((first, "prefill", PREFILL), (Graph(first), "decode", 1)):
        _signature(g, key, count, layout, capacity, buffers)
    return first.bytes()


def _signature(g, key, count, layout, capacity, buffers):
    def shared(array):
        buffers[id(array)] = buffers.get(id(array)) or g.buffer(array)
        return g.tensor(array.shape, buffer=buffers[id(array)])

    rows, is_split, outputs = [1, count, WIDTH], layout == "split", []
    if layout in ("embedder", "split"):
        x = g.input(rows, "embeddings")
    else:
        x = g.op("GATHER", [shared(TABLE), g.input([1, count], "tokens", "int32")], rows)
    mask = g.input([1, count, capacity + count * is_split], "mask_global" if is_split else "mask")
    if is_split:
        waves = g.input(rows, "pos_emb_sin")
    else:
        waves = _waves(g, positions := g.input([count], "input_pos", "int32"), count)
        start, zero = g.op("SLICE", [positions, [0], [1]], [1], dtype="int32"), g.operand([0])
        places = [_joined(g, own, 0, "int32") for own in ([zero, start, zero], [zero, zero, start])]
    if layout == "window":  # A second mask, which the model makes at the cache's full length.
        table = floats(np.where(np.tri(capacity, k=-WINDOW), -1e9, 0))
        local = g.op("GATHER", [table, positions], [count, capacity])
        mask = add(g, mask, local)
    x = add(g, x, mul(g, waves, floats([0.25])))
    for at, block in enumerate(MATRICES):
        keys = g.input([1, capacity, WIDTH], f"kv_cache_k_{at}")
        values = g.input([1, WIDTH, capacity], f"kv_cache_v_{at}")
        n, names = (
            norm(g, x),
            [f"kv_{'slice' if is_split else 'cache'}_{kind}_{at}" for kind in "kv"],
        )
        new = [
            g.dense(n, shared(block["k"])),
            transposed(g, g.dense(n, shared(block["v"])), [0, 2, 1]),
        ]
        if not is_split:
            parts = zip((keys, values), new, places, strict=True)
            keys, values = new = [g.op("DYNAMIC_UPDATE_SLICE", list(part)) for part in parts]
        for tensor, name in zip(new, names, strict=True):
            g.graph.tensors[tensor].name = name
        outputs += new
        if count > 1 and at == BLOCKS - 1:
            break
        scores = matmul(g, q := g.dense(n, shared(block["q"])), keys, adj_y=True)
        scores = _joined(g, [scores, matmul(g, q, new[0], adj_y=True)], 2) if is_split else scores
        shares = g.op("SOFTMAX", [add(g, scores, mask)], options=fb.SoftmaxOptionsT(1))
        if is_split:
            old, recent = (
                g.op("SLICE", [shares, [0, 0, begin], [1, count, size]], [1, count, size])
                for begin, size in ((0, capacity), (capacity, count))
            )
            mixed = add(g, matmul(g, old, values, True), matmul(g, recent, new[1], True))
        else:
            mixed = matmul(g, shares, values, adj_y=True)
        x = add(g, x, g.dense(mixed, shared(block["o"])))
    outputs += [g.dense(norm(g, x), HEAD, name="logits")] if count == 1 else []
    g.outputs(*outputs, signature=key)


def container(layout="plain", capacity=WIDTH, jinja=None, main=None):
    """By default the cache is as long as the model is wide, so lengths cannot tell its axis."""
    models = {DECODER: main or decoder(layout, capacity)}
    if layout in ("embedder", "split"):
        g = Graph()
        ids = g.input([1, 1], "token_ids", "int32")
        rows = g.op("GATHER", [TABLE, ids], [1, 1, WIDTH], name="embeddings")
        models[EMBEDDER] = g.outputs(rows, signature="decode_embedder").bytes()
    if layout == "split":
        g = Graph()
        waves = _waves(g, g.input([1], "input_pos", "int32"), 1, "pos_emb_sin")
        models["tf_lite_aux"] = g.outputs(waves, signature="decode_rope").bytes()
    return chat_container(models, jinja, WORDS)


def text(count=600, seed=0):
    """Mostly counting up, as the model expects."""
    steps = np.random.default_rng(seed).choice([1, 1, 1, 37], count)
    return " ".join(WORDS[at] for at in np.cumsum(steps) % len(WORDS))
