"""Text stays as it was typed, and a fault in a config is named."""

import pytest

from tiletune.config.load import compose_config, config_yaml
from tiletune.errors import UserError

TYPED = [
    ("prompt", "What is it, roughly?"),
    ("prompt", "Give ${currency} and ${oc.env:HOME}, or ${ alone"),
    ("prompt", '"Total" or "sum"\\'),
    ("prompt", "no"),
    ("system", "[OCR] Don't guess (ever).\n\x1b[0m "),
    ("split", "train[:1000]"),
    ("subset", "2014_01"),
    ("subset", "2.10"),
    ("subset", "1e3"),
    ("subset", "français"),
    ("path", "[2024] scans/a=b.jsonl"),
    ("path", "caf\udce9/it's.jsonl"),
]


def from_file(tmp_path, content, *pairs):
    (tmp_path / "my.yaml").write_text(content)
    return compose_config(pairs, str(tmp_path / "my.yaml"))


@pytest.mark.parametrize(("key", "typed"), TYPED)
def test_a_text_key_takes_what_was_typed_and_reads_back_from_the_runs_config(tmp_path, key, typed):
    config = compose_config([f"data.{key}={typed}"])
    assert getattr(config.data, key) == typed
    assert from_file(tmp_path, config_yaml(config)) == config


def test_so_does_text_in_a_mix_and_in_a_file(tmp_path):
    mix = "data.mix=[{path: données (1).jsonl, subset:2014_01,weight:2}, {path:'a,b',prompt:${x}}]"
    content = """
        data:
          mix:
          - {path: données (1).jsonl, subset: 2014_01, weight: 2}
          - {path: "a,b", prompt: "${x}"}
    """
    for config in (compose_config([mix]), from_file(tmp_path, content)):
        first, second = config.data.mix
        assert (first.path, first.subset, first.weight) == ("données (1).jsonl", "2014_01", 2)
        assert (second.path, second.prompt, second.subset) == ("a,b", "${x}", None)


def test_quotes_escapes_and_interpolation_mean_what_they_did(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    content = "output_dir: run-${model.tile_size}\ntrain: {steps: '${train.batch_size}'}\n"
    pairs = ("model.tile_size=70", "data.path=${oc.env:ROOT}/a", r"data.prompt='In \${x}, it\'s'")
    config = from_file(tmp_path, content + "optimizer: {lr: 1e-4}", *pairs)
    assert (config.output_dir, config.data.path, config.train.steps) == ("run-70", "/data/a", 16)
    assert (config.data.prompt, config.optimizer.lr) == ("In ${x}, it's", 1e-4)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("train: {batchsize: 8}", "line 1: There is no config key train.batchsize. Did you mean"),
        ("optimizer:\n  lr: 0,001", "line 2: Bad value for optimizer.lr"),
        ("train:\n  trainable: decoder", "line 2: train.trainable takes a list"),
        ("train: 8", "line 1: train takes keys"),
        ("data:\n  mix:\n  - wieght: 2", "line 3: There is no config key data.mix.0.wieght"),
        ("optimizer: {lr: -1}", "optimizer.lr cannot be -1"),
        ("train: {steps: 1, steps: 2}", "duplicate key steps"),
        ("train: {steps: 1", "Cannot read"),
    ],
)
def test_a_fault_in_a_file_names_the_file_and_the_key(tmp_path, content, named):
    with pytest.raises(UserError) as raised:
        from_file(tmp_path, content)
    assert "my.yaml" in str(raised.value) and named in str(raised.value)


@pytest.mark.parametrize("key", ["train.batch_size", "train.epochs", "lora.rank", "data.workers"])
def test_an_absurd_size_is_refused_with_its_limit(key):
    with pytest.raises(UserError, match=f"{key} cannot be 10000000000. Give at most"):
        compose_config([f"{key}=10000000000"])


def test_text_with_brackets_in_a_list_is_kept_whole_or_refused():
    [source] = compose_config(["data.mix=[{path:[ab]*.jsonl,prompt:[OCR] Read it}]"]).data.mix
    assert (source.path, source.prompt) == ("[ab]*.jsonl", "[OCR] Read it")
    with pytest.raises(UserError, match=r"data\.mix has a stray bracket"):
        compose_config(["data.mix=[{path:a.jsonl,prompt:Reply as {json}}]"])
