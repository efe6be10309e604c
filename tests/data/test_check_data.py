import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.data.rows import chat, write
from tests.support.local_model import all_logits, load_model
from tests.support.oracle import our_samples
from tests.support.tiny import PHOTOS
from tests.support.tracing import Trace
from tiletune.cli import main


@pytest.fixture
def check(tiny, tmp_path, capsys):
    """Runs the command on a checkpoint without weights. Gives its status and all it printed."""
    model = shutil.copytree(
        tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )

    def run(rows, *arguments):
        data = write(tmp_path / "train.jsonl", rows)
        keys = [f"checkpoint.path={model}", f"data.path={data}", f"output_dir={tmp_path / 'out'}"]
        try:
            main(["check-data", *keys, *arguments])
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run


def test_it_reports_spread_samples_resolution_and_a_picture(check, tmp_path):
    for name, size in {"small": (40, 40), "wide": (100, 30), "large": (200, 200)}.items():
        Image.new("RGB", size, "red").save(tmp_path / f"{name}.png")
    rows = [chat("Q", "[b]\x1b", image=f"{name}.png") for name in ("small", "wide", "large")]
    rows.append(chat("Q", "A", "Q", "A" * 99))
    status, text = check(rows, "model.tile_size=42", "data.max_tokens=60")

    assert status == 0
    assert "4 rows: 4 good, 0 bad." in text
    assert "1 cut and 0 dropped" in text
    assert re.search(r"tiles +0 +1 +4 +4 +4 +8 ", text)
    assert re.search(r"14 +3 of 3 \(100%\)", text)
    assert re.search(r"28 \(checkpoint\) +2 of 3 \(67%\)", text)
    assert re.search(r"42 \(this run\) +1 of 3 \(33%\) +100% ", text)
    assert "<|image|>Q<|eot_id|>" in text
    assert "\n\n[[[b]\\x1b<|eot_id|>]]" in text
    colours = {colour for _, colour in Image.open(tmp_path / "out/tiling.png").getcolors(10**6)}
    assert {(255, 0, 0), (0, 0, 0), (255, 0, 255)} <= colours  # image, padding and tile borders


def test_it_lists_every_problem_including_images_that_fail_to_decode(check, tmp_path):
    write(tmp_path / "cut.jpg", PHOTOS[0].read_bytes()[:20_000])
    rows = [chat("Q", "A"), chat("Q", "A", image="cut.jpg"), *[chat("Q")] * 100]
    status, text = check(rows)
    assert status == 1
    assert re.findall(r"^train\.jsonl:(\d+): ", text, re.MULTILINE) == ["2", "3"]
    assert "no assistant turn (100 rows, also train.jsonl:4-102)" in text
    assert "cut.jpg is corrupt" in text
    assert "101 bad rows" in text
    assert check(rows, "data.bad_rows=skip")[0] == 0


def test_it_lists_columns_and_counts_rows_with_images(check):
    rows = [chat("Q", "A", id=1, image=str(PHOTOS[0])), chat("Q", "A", context="C")]
    text = check(rows, "--show", "0")[1]
    assert "Rows with images: 1 of 2." in text
    assert (
        "read image, messages; ignored context, id. Warning: the answers may depend on context"
        in text
    )
    assert "train.trainable" not in text
    assert "Add decoder to train.trainable" in check(rows[1:])[1]


def test_it_can_measure_a_sample_of_the_rows(check):
    status, text = check([chat("Q", "A")] * 99 + [chat("Q")], "--measure", "10", "--show", "0")
    assert status == 1
    assert "measured on 10 of them" in text
    assert "train.jsonl:100: no assistant turn" in text


def test_its_help_needs_no_torch():
    program = "import sys, tiletune.cli.check_data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_its_costs_are_the_flops_that_the_model_spends(check, tiny, tmp_path):
    # The formula leaves out the fillers that round a tile up to 8 tokens, so it needs a real few.
    folder = tiny(tile_size=196)
    Image.new("RGB", (350, 350), "red").save(tmp_path / "a.png")
    _, text = check([chat("Q", "A", image="a.png")], f"checkpoint.path={folder}")
    stated = [float(x) for x in re.findall(r"\(this run\) .* ([\d.]+) *$", text, re.MULTILINE)]
    model, trace = load_model(folder), Trace()
    with trace.recording():
        all_logits(model, *our_samples(folder, tmp_path / "train.jsonl"))
    [sample], _ = our_samples(folder, tmp_path / "train.jsonl")
    head = 2 * len(sample.tokens) * model.decoder.output.weight.numel()
    assert stated == pytest.approx([(trace.work["flops"] - head) / 1e9] * 2, rel=0.05)
    assert "would save nothing" in text


def test_it_says_what_grouping_by_image_would_save(check, tmp_path):
    for n in range(20):
        Image.new("RGB", (200, 200), (n, 0, 0)).save(tmp_path / f"{n}.png")
    rows = [chat(f"{q}?", "A", image=f"{n}.png") for q in range(4) for n in range(20)]

    def saving(*keys):
        _, text = check(rows, "train.batch_size=4", "model.tile_size=112", *keys)
        assert "60 of 80 rows show an earlier row's images" in text
        return list(map(float, re.findall(r"([\d.]+)x(?: less)?\.", text)))

    [roomy], (cramped, at_best) = saving(), saving("train.micro_batch_size=1")
    assert 2.5 < roomy < 4
    assert cramped == 1 and at_best >= roomy
