"""Generation and scores, against transformers."""

import json
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook

import tiletune
from tests.support.oracle import encode, load_transformers, read_rows, token_mean_loss
from tests.support.runs import IMAGE, ROWS, chat, overrides, run_recipe, text, write_dataset
from tiletune.cli import main
from tiletune.config.load import compose_config
from tiletune.errors import UserError
from tiletune.inference.evaluate.job import evaluate
from tiletune.inference.generate import Question, stream_answer
from tiletune.inference.metrics import anls, exact_match
from tiletune.inference.sampling import Sampling
from tiletune.models.common.decoder import Decoder

NEW_TOKENS = 24


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(ranks, tiny, data, tmp_path_factory):
    """Trained until it gets some answers right and ends its turns."""
    output = tmp_path_factory.mktemp("run")
    settings = ("train.steps=40", "optimizer.lr=2e-2", "train.trainable=[encoder,fusion,decoder]")
    resize = ("model.tile_size=42", "train.micro_batch_size=3")
    ranks(1).run(run_recipe, overrides(tiny(), data, output, *settings, *resize))
    return output


def transformers_reply(model, processor, messages, images):
    inputs = encode(processor, messages, images, prompt=True)
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def answer(pairs, images, new_tokens):
    encoder_passes = []

    def count(module, *_):
        encoder_passes.extend([1] * (type(module).__name__ == "Encoder"))

    with register_module_forward_hook(count):
        question = Question("What is it?", images, None, new_tokens)
        return list(stream_answer(compose_config(pairs), question, Sampling())), len(encoder_passes)


@pytest.mark.parametrize(
    ("tp", "names", "trained"),
    [(1, ["1x1.png"], True), (2, ["2x2.png", "1x2.png"], False), (1, [], False)],
)
def test_greedy_generation_streams_what_transformers_generates(
    ranks, tiny, run, data, tp, names, trained
):
    paths = [data.parent / name for name in names]
    pairs = [f"checkpoint.path={run if trained else tiny()}", f"mesh.tp={tp}"]
    (pieces, passes), *others = ranks(tp).run(answer, pairs, paths, NEW_TOKENS)
    messages = [{"role": "user", "content": [IMAGE] * len(paths) + [text("What is it?")]}]
    reference = load_transformers(run / "final" if trained else tiny())
    expected = transformers_reply(*reference, messages, list(map(Image.open, paths)))
    assert "".join(pieces) == expected + "\n"
    assert len(pieces) > 2 or not expected.strip("\ufffd")  # which may yet become characters
    assert passes == bool(names)
    assert all(not silent for silent, _ in others)


def test_sampling_follows_the_tempered_probabilities_within_the_nucleus():
    probabilities = torch.tensor([0.1, 0.5, 0.05, 0.35])
    logits, uniform = probabilities.log().expand(2000, 4), torch.arange(2000) / 2000
    tokens, log_probs = Sampling(temperature=0.5, top_p=0.9).choose(logits, uniform)
    assert set(tokens.tolist()) == {1, 3}
    assert (tokens == 1).float().mean() == pytest.approx(0.5**2 / (0.5**2 + 0.35**2), abs=1e-3)
    torch.testing.assert_close(log_probs.exp(), probabilities[tokens.long()])


def score(pairs, sizes):
    return evaluate(compose_config(pairs), sizes, NEW_TOKENS)


@pytest.mark.parametrize(("size", "tp"), [(1, 1), (3, 1), (4, 2)])
def test_eval_scores_each_row_once_as_transformers_would(ranks, run, data, tmp_path, size, tp):
    pairs = overrides(run, data, tmp_path, f"mesh.tp={tp}", "train.micro_batch_size=4")
    trained, resized = ranks(size).run(score, pairs, [42, 28])[0]
    model, processor = load_transformers(run / "final")
    rows = read_rows(data)
    replies = [transformers_reply(model, processor, turns[:-1], images) for turns, images in rows]
    predictions = list(map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines()))
    assert [row["prediction"] for row in predictions if row["tile_size"] == 42] == replies
    assert trained.loss == pytest.approx(token_mean_loss(model, processor, rows).item(), abs=1e-4)
    right = sum(
        reply == turns[-1]["content"] for reply, (turns, _) in zip(replies, rows, strict=True)
    )
    assert right > 0 and trained.exact_match == pytest.approx(right / len(ROWS))
    assert (resized.tile_size, resized.samples) == (28, len(ROWS)) and resized.loss != trained.loss


def refused_answer(pairs):
    with pytest.raises(UserError) as caught:
        answer(pairs, [], 1)
    return str(caught.value)


def test_a_prompt_over_max_tokens_is_wrong_for_eval_and_refused_by_generate(ranks, tiny, tmp_path):
    data = write_dataset(tmp_path, [chat("Q", "A"), chat(*["Q", "A"] * 9)])
    pairs = overrides(tiny(), data, tmp_path / "out", "data.max_tokens=30")
    [[scores]] = ranks(1).run(score, pairs, None)
    assert (scores.samples, scores.too_long, scores.skipped) == (2, 1, 0)
    [message] = ranks(1).run(refused_answer, pairs)
    assert "does not fit data.max_tokens=30" in message


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "similarity"),
    [
        (" Coca  Cola", ["pepsi", "coca cola"], 1, 1),
        ("sitting", ["kitten"], 0, 1 - 3 / 7),
        ("12", ["13"], 0, 0.5),
        ("abxyz", ["abcde"], 0, 0),
        ("", ["a"], 0, 0),
    ],
)
def test_scores_follow_the_docvqa_definition(prediction, answers, exact, similarity):
    assert exact_match(prediction, answers) == exact
    assert anls(prediction, answers) == pytest.approx(similarity)


def test_generate_takes_data_system_as_it_takes_the_flag(idefics3, capsys):
    def reply(*arguments):
        model = f"checkpoint.path={idefics3('smolvlm')}"
        main(["generate", model, "--prompt=Which?", "--max-new-tokens=8", *arguments])
        return capsys.readouterr().out

    assert reply("data.system=Be brief.") == reply("--system=Be brief.") != reply()


def decoder_tokens_of_all_turns(model, folder, turns, image):
    first = [IMAGE, text("Question 0?")] if image else "Question 0?"
    later = (part for n in range(1, turns) for part in (f"Question {n % 10}?", "Answer."))
    data = write_dataset(folder, [chat(first, "Answer.", *later, images=["1x1.png"] * image)])
    with patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as passes:
        result = tiletune.evaluate(model, data=data, turns="all", max_new_tokens=2)
    assert len(result.predictions) == turns
    return sum(len(call.args[1].input_ids) for call in passes.call_args_list)


@pytest.mark.parametrize("image", [True, False])
def test_all_turns_cost_one_pass_over_the_conversation(tiny, idefics3, tmp_path, image):
    for model in (tiny(), idefics3("smolvlm")):
        few, more, most = (
            decoder_tokens_of_all_turns(model, tmp_path, n, image) for n in (4, 8, 16)
        )
        assert most - more == 2 * (more - few)
