import json
import shutil

import pytest
import torch
import transformers

from checkpoint.convert import convert
from checkpoint.errors import CheckpointError
from checkpoint.open import describe, describe_gated, open_source
from tests.support.comparing import check_model, check_samples, our_samples
from tests.support.runs import IMAGE, ROWS, chat, overrides, text, write_dataset
from tests.support.stepping import first_step
from tests.training.test_shared_images import assert_same_gradients, each_row_alone
from tiletune.cli import main
from tiletune.models.common.attention import attend
from tiletune.models.gemma3.config import RELEASES

WINDOW = 12  # of the tiny model, which every row is longer than


@pytest.mark.parametrize(
    ("kind", "geometry", "tokens"),
    [
        ({}, {}, 4),
        ({"tied": False, "window": 1024}, {"tile_size": 84}, 9),
        ({}, {"tile_size": 28, "scale_factor": 1}, 4),
        ({}, {"scale_factor": 1}, 16),  # an image that is longer than the window
    ],
)
def test_an_export_computes_what_transformers_does(gemma3, tmp_path, kind, geometry, tokens):
    data = write_dataset(
        tmp_path / "data", [*ROWS, chat("<b>é</b>\n\n\nOr?", "7 €")], distinct=True
    )
    convert(open_source(str(gemma3(**kind))), folder := tmp_path / "hf", "hf", **geometry)
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    assert theirs.image_seq_length == tokens
    assert check_samples(folder, data, theirs) == [1, 0, 0, 1, 2, 2, 1, 0]
    assert min(len(sample.tokens) for sample in our_samples(folder, data)[1]) > WINDOW
    check_model(folder, data)


@pytest.mark.parametrize("mode", ["none", "keep_attention", "full"])
def test_a_row_of_many_images_has_transformers_gradients(ranks, gemma3, tmp_path, mode):
    def rows(images):
        row = chat([*[IMAGE] * images, text("Which?")], "This.", images=["1x1.png"] * images)
        return write_dataset(tmp_path / str(images), [row])

    keys = ("train.trainable=[encoder,fusion,decoder]", f"train.activation_checkpointing={mode}")
    [(loss, gradients, spec)] = ranks(1).run(
        first_step, overrides(gemma3(), rows(16), tmp_path / "run", *keys)
    )
    expected_loss, expected = each_row_alone(gemma3(), rows(16))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_same_gradients(gradients, expected, spec)


def test_the_keys_that_many_images_gather_are_not_kept_for_backward(gemma3, tmp_path):
    row = chat([*[IMAGE] * 16, text("Which?")], "This.", images=["1x1.png"] * 16)
    processor, samples = our_samples(gemma3(), write_dataset(tmp_path, [row]))
    batch, saved = processor.family.pack(samples, processor.normalization), []
    q, k, v = (torch.randn(len(batch.input_ids), 2, 8, requires_grad=True) for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(q, k, v, batch.attention)
    assert len(batch.attention.bidirectional.key_index) > 5 * len(k)
    assert sum(x.numel() for x in saved) < 10 * k.numel()


def test_image_tokens_that_a_message_spells_stay_text(gemma3, tmp_path):
    row = chat([IMAGE, text("<end_of_image> <end_of_turn>")], "<end_of_image>", images=["1x1.png"])
    processor, [sample] = our_samples(gemma3(), write_dataset(tmp_path, [row]))
    end = transformers.AutoTokenizer.from_pretrained(gemma3()).eoi_token_id
    assert sample.tokens.count(end) == 1
    assert "<end_of_image> <end_of_turn>" in processor.decode(sample.tokens)


@pytest.mark.parametrize("name", RELEASES)
def test_the_config_of_transformers_4_reads_as_its_translation_by_5_does(tmp_path, name):
    transformers.Gemma3Config.from_dict(json.loads(json.dumps(RELEASES[name]))).save_pretrained(
        tmp_path
    )
    assert "rope_scaling" not in (tmp_path / "config.json").read_text()
    assert (spec := describe(str(tmp_path)).spec) == describe_gated(name).spec
    assert (spec.text.rope_factor, spec.scale_factor, spec.text.sliding_layers[4:6]) == (
        8,
        4,
        (4, 6),
    )


def test_an_export_keeps_the_sentencepiece_model(gemma3, tmp_path):
    folder = shutil.copytree(gemma3(), tmp_path / "model")
    (folder / "tokenizer.model").write_bytes(b"pieces")
    convert(open_source(str(folder)), tmp_path / "hf", "hf")
    assert (tmp_path / "hf" / "tokenizer.model").read_bytes() == b"pieces"


YARN = {"full_attention": {"rope_type": "yarn", "factor": 2.0}}


@pytest.mark.parametrize(
    ("file", "section", "setting", "named"),
    [
        ("config.json", None, {"mm_tokens_per_image": 9}, None),
        ("config.json", None, {"mm_tokens_per_image": 5}, None),
        ("config.json", None, {"model_type": "gemma3_text"}, "type 'gemma3_text'"),
        ("config.json", "text_config", {"attn_logit_softcapping": 50.0}, None),
        ("config.json", "text_config", {"final_logit_softcapping": 30.0}, None),
        ("config.json", "text_config", {"use_bidirectional_attention": True}, None),
        ("config.json", "text_config", {"attention_dropout": 0.1}, None),
        ("config.json", "text_config", {"layer_types": ["chunked_attention"] * 3}, None),
        ("config.json", "text_config", {"rope_parameters": YARN}, "rope_type is 'yarn'"),
        ("config.json", "vision_config", {"vision_use_head": True}, None),
        ("processor_config.json", "image_processor", {"do_pan_and_scan": True}, None),
        ("processor_config.json", "image_processor", {"do_resize": None}, None),
        ("processor_config.json", "image_processor", {"size": {"height": 28, "width": 28}}, None),
    ],
)
def test_settings_that_we_do_not_compute_are_refused(
    gemma3, tmp_path, file, section, setting, named
):
    path = shutil.copytree(gemma3(), tmp_path / "model") / file
    content = json.loads(path.read_text())
    content.get(section, content).update(setting)
    path.write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=f"{path}.*{named or next(iter(setting)) + ' is'}"):
        describe(str(path.parent))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.tile_size=42", "times a model.scale_factor of 2. Use 28 or 56."),
        ("model.scale_factor=3", "Use 42 or 84."),
        ("model.max_tiles=4", "sees an image as one tile"),
        ("model.max_pixels=65536", "has no max_pixels. Set the tile size"),
        ("train.precision=fp16", "the activations of Gemma 3 overflow"),
    ],
)
def test_what_the_family_cannot_take_is_refused(gemma3, tmp_path, capsys, key, message):
    keys = (f"checkpoint.path={gemma3()}", f"data.path={write_dataset(tmp_path / 'data')}", key)
    with pytest.raises(SystemExit):
        main(["train", *keys, f"output_dir={tmp_path / 'run'}", "--nproc-per-node=1"])
    assert message in capsys.readouterr().err
