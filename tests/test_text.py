"""Text and chats as samples, for each kind of model that takes them."""

import json
import sys

import language_models as lm
import numpy as np
import pytest
from builder import Graph
from containers import DECODER, MODEL, sections
from runtimes import LITERT, MODELS, run
from signal_helpers import mul
from transformer_models import TOKENS, counting_model, word_tokenizer

from tflite_quantizer import DataError, Quantizer, QuantizerError, compare
from tflite_quantizer.cli import main
from tflite_quantizer.data.reading import Reading
from tflite_quantizer.execution.outputs import as_shipped
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.language import passages, texts
from tflite_quantizer.source import open_input

JINJA = "{% for m in messages %}{{ 'user' if m.role == 'user' else 'model' }} {{ m.content }} end {% endfor %}"  # noqa: E501
every_layout = pytest.mark.parametrize("layout", lm.LAYOUTS)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_text(lm.text())
    return tmp_path / "text.txt"


@pytest.fixture
def tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(word_tokenizer(lm.WORDS)))
    return tmp_path / "tokenizer.json"


def read(model, file, **options):
    return texts.read_text(open_input(model), [file], Reading(**options))


def feed(call, name):
    return dict(zip(dict(call.entry.inputs), call.load(), strict=True))[name]


@every_layout
def test_decode_steps_give_the_logits_of_the_whole_sequence(layout, file):
    found = read(lm.container(layout), file, samples=3)
    steps = [call for call in found.calls if call.label]
    assert len(steps) == 3 * lm.PREFILL and feed(steps[0], "kv_cache_v_0").shape[-1] == lm.PREFILL
    actual = [values.ravel() for *_, values in as_shipped(found.decoder.model, steps)]
    expected = np.vstack([lm.logits_of(own[: lm.PREFILL]) for own in found.passages])
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert [call.label.load()[0] for call in steps[: lm.PREFILL]] == found.passages[0][1:-1]
    assert {own[0] for own in found.passages} == {200}


@every_layout
def test_shortcuts_reach_the_head_without_the_earlier_blocks(layout, file):
    found = read(lm.container(layout), file, samples=2)
    model, short = found.decoder.model, found.calls[0].shortcuts
    sweep, logits = Sweep(model, 1, short), dict(found.decoder.decode.outputs)["logits"]
    assert 2 * sum(map(len, sweep.stages())) < len(model.subgraphs[1].ops)
    actual = [values[logits].ravel() for values in sweep.values([logits])]
    np.testing.assert_allclose(actual, lm.logits_of(found.passages[0][: lm.PREFILL]), atol=2e-3)


@pytest.mark.parametrize("layout", lm.LAYOUTS[:3])
def test_the_disk_does_not_follow_the_cache(layout, file):
    def spooled(capacity):
        calls = read(lm.container(layout, capacity), file, samples=4).calls
        return sum(spool.size for spool in {f.spool for call in calls for f in call.feeds})

    assert spooled(4096) == spooled(32)


@pytest.mark.filterwarnings("error")
@every_layout
def test_text_fits_a_container_that_keeps_its_whole_cache(layout, file, tmp_path):
    source = lm.container(layout)
    result = Quantizer(source).quantize("int4", calibration=file)
    plain = Quantizer(source).quantize("dynamic_wi4b32_afp32").to_bytes()
    (other := tmp_path / "other.txt").write_text(lm.text(seed=1))
    ours, theirs = (compare(source, m, other, layer_samples=0) for m in (result.to_bytes(), plain))
    assert ours.score.kl < 0.8 * theirs.score.kl and result.sections[DECODER].plan.check.held_out
    calls = [c for c in read(source, file, samples=1).calls if c.label]
    feeds = {name: np.zeros(t.shape, t.type.lower()) for name, t in calls[0].entry.inputs}
    feeds |= {n: feed(calls[0], n) for n in feeds if not n.startswith(("kv", "mask"))}
    feeds[next(n for n in feeds if "mask" in n)][..., int(layout != "split") : lm.WIDTH] = -1e9
    for runtime in LITERT:
        logits = run(sections(result.to_bytes())[MODEL, DECODER], feeds, runtime, "decode")[
            "logits"
        ]
        assert logits.argmax() == lm.logits_of([200]).argmax()


def test_the_last_block_learns_from_shortcuts(file, tmp_path, monkeypatch):
    def error():
        result = Quantizer(lm.container()).quantize("int4", calibration=file)
        return result.compare(file, layer_samples=0).score.kl

    monkeypatch.setattr(texts.read_text, "__defaults__", (passages.Stepping(32, 32, True), False))
    with_shortcuts = error()
    monkeypatch.setattr(passages, "find_shortcut", lambda decoder: None)
    assert with_shortcuts < 0.95 * error()


@pytest.mark.parametrize("layout", ["plain", "split"])
def test_text_calibrates_static_recipes_and_statistics(layout, file):
    quantizer = Quantizer(lm.container(layout))
    direct = quantizer.quantize("static_wi8_ai8", calibration=file)
    assert direct.compare(file, layer_samples=0).score.agreement > 0.9
    saved = quantizer.quantize("static_wi8_ai8", calibration=quantizer.calibrate(file))
    assert saved.compare(file, layer_samples=0).score.agreement > 0.9


def test_auto_takes_text(file):
    result = Quantizer(lm.container()).auto(file, max_kl=0.05)
    assert result.score.kl <= 0.05 and result.size < result.input_size


@every_layout
def test_compare_gives_a_language_models_figures(layout, file, tmp_path, capsys):
    source, small = tmp_path / "model.litertlm", tmp_path / "small.litertlm"
    source.write_bytes(lm.container(layout))
    Quantizer(source).quantize().save(small)
    words = ["compare", source, small, "--data", file, "--samples", "4", "--json"]
    assert main([*map(str, words), "--html", str(tmp_path / "page.html")]) == 0
    report = json.loads(capsys.readouterr().out)
    losses = [
        np.log(np.exp(row).sum()) - row[token]
        for own in read(source, file, samples=4).passages
        for row, token in zip(lm.logits_of(own[:-2]), own[1:-1], strict=True)
    ]
    assert report["float_perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert report["perplexity"] == pytest.approx(report["float_perplexity"], rel=0.2)
    assert 0 < report["kl"] < 0.02 and report["agreement"] > 0.9 and report["layers"]
    assert report["quantized"]["tokens_per_second"].keys() == {"prefill", "decode"}
    assert "Perplexity" in (tmp_path / "page.html").read_text("utf-8")


def test_each_model_is_compared_on_its_own_cache(file, monkeypatch):
    """The second model differs only in its prefill signature."""
    whole, first = lm.container(), Graph()
    lm._signature(Graph(first), "decode", 1, "plain", lm.WIDTH, {})
    monkeypatch.setitem(lm.MATRICES[0], "v", -4 * lm.MATRICES[0]["v"])
    lm._signature(first, "prefill", lm.PREFILL, "plain", lm.WIDTH, {})
    assert compare(whole, lm.container(main=first.bytes()), file, layer_samples=0).score.kl > 0.01


@pytest.mark.parametrize("jinja", [None, JINJA])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]},
        {"conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
        {"prompt": "w1", "completion": "w2"},
        [{"role": "User", "content": [{"text": "w1"}]}, {"role": "model", "content": "w2"}],
    ],
)
def test_chats_go_through_the_template(record, jinja, tmp_path):
    (path := tmp_path / "chats.JSONL").write_text(f"{json.dumps(record)}\n\n" * 9)
    source = lm.container(jinja=jinja)
    if not jinja:  # Its prefix for the model has no space after it.
        path.write_text(path.read_text().replace('"w2"', '" w2"'))
    assert all(own[:6] == [200, 201, 1, 202, 203, 2] for own in read(source, path).passages)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(encoding, tmp_path):
    content = lm.text().replace("w5 ", "w5\n")
    (clean := tmp_path / "clean.txt").write_text(content)
    (saved := tmp_path / "saved.TXT").write_text(content, encoding, newline="\r\n")
    assert read(lm.container(), saved).passages == read(lm.container(), clean).passages


def test_a_long_text_is_read_from_all_over(tmp_path):
    (path := tmp_path / "long.txt").write_text("w1 w2\n" * 50_000 + "w3 w4\n" * 50_000)
    found = read(lm.container(), path, samples=4).passages
    assert [max(own[1:]) for own in found] == [2, 2, 4, 4]


def test_a_bare_language_model_takes_a_tokenizer(file, tokenizer):
    quantizer = Quantizer(counting_model())
    result = quantizer.quantize("int4", calibration=file, tokenizer=tokenizer.parent)
    found = result.compare(file, tokenizer=tokenizer, layer_samples=0)
    assert found.score.agreement > 0.9 and found.score.float_accuracy == pytest.approx(
        0.75, abs=0.1
    )
    assert found.perplexity == pytest.approx(found.float_perplexity, rel=0.5)
    call = read(counting_model(), file, tokenizer=tokenizer).calls[0]
    assert feed(call, "ids")[0, 1:].tolist() == call.label.load()[: TOKENS - 1].tolist()
    with pytest.raises(DataError, match=r"without a tokenizer.*--tokenizer"):
        quantizer.calibrate(file)


def test_an_encoder_gets_a_line_for_each_sample(tmp_path, tokenizer):
    g = Graph()
    ids, mask = (g.input([1, 6], name, "int32") for name in ("input_ids", "attention_mask"))
    rows = g.op("GATHER", [lm.TABLE, ids], [1, 6, lm.WIDTH])
    model = g.outputs(mul(g, rows, g.reshape(g.op("CAST", [mask]), [1, 6, 1]))).bytes()
    frame = {"type": "BertProcessing", "cls": ["start", 200], "sep": ["end", 202]}
    tokenizer.write_text(json.dumps(word_tokenizer(lm.WORDS) | {"post_processor": frame}))
    (path := tmp_path / "lines.txt").write_text("w7 w8\n\nw1 w2 w3 w4 w5 w6 w7\n")
    short, long = read(model, path, tokenizer=tokenizer).calls
    assert feed(short, "input_ids").tolist() == [[200, 7, 8, 202, 0, 0]]
    assert feed(short, "attention_mask").tolist() == [[1, 1, 1, 1, 0, 0]]
    assert feed(long, "input_ids").tolist() == [[200, 1, 2, 3, 4, 202]]


def test_sentencepiece_serves_too(file, tmp_path):
    import sentencepiece

    with (path := tmp_path / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lm.WORDS), model_writer=model, vocab_size=20, minloglevel=2
        )
    first = read(counting_model(), file, tokenizer=path).passages[0]
    decoded = sentencepiece.SentencePieceProcessor(str(path)).decode(first)
    assert first[0] == 1 and decoded[:-2] in lm.text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "w1 w2", "the text has 2 tokens, and one passage takes 17"),
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", '{"text": "w1"}\n{"question": 1}', r"line 2 of .*a\.jsonl is neither"),
    ],
)
def test_bad_text_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message):
        Quantizer(lm.container()).calibrate(tmp_path / name)


def test_what_does_not_go_together_is_named(file, tokenizer, monkeypatch):
    with pytest.raises(DataError, match="the model takes no tokens"):
        Quantizer(MODELS / "digits.tflite").calibrate(file)
    with pytest.raises(DataError, match=r"gives the id \d+, and the model knows 128"):
        Quantizer(MODELS / "decoder.tflite").calibrate(file, tokenizer=tokenizer)
    with pytest.raises(DataError, match=r"cannot read .*text\.txt"):
        Quantizer(counting_model()).calibrate(file, tokenizer=file)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(QuantizerError, match=r"pip install .*tokenizers"):
        Quantizer(lm.container()).calibrate(file)
