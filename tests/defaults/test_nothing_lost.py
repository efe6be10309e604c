"""No signal, closed pipe or rerun loses work, and nothing that is meant for upload leaks."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import tiletune
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import open_source
from checkpoint.run_layout import saved_steps
from tests.defaults.conftest import write_scans
from tests.support.receipts import read_lines, write_rows
from tests.support.runs import overrides
from tiletune.inference.decoding import DecodeBatch
from tiletune.training.outputs.metrics import read_metrics


@contextmanager
def training(model, data, *more, prefix=(), **streams):
    """In a process group of its own, as a shell's job is."""
    keys = overrides(model, data, "run", "train.steps=100000", "checkpoint.every=50000")
    words = [*prefix, Path(sys.executable).with_name("tiletune"), "train", *keys, *more]
    with subprocess.Popen(words, start_new_session=True, **streams) as process:
        try:
            wait_for_steps(process, 2)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_steps(process, more):
    wanted, deadline = len(read_metrics(Path("run"))) + more, time.monotonic() + 300
    while len(read_metrics(Path("run"))) < wanted:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def assert_saved():
    assert list(saved_steps(Path("run"))) == [len(read_metrics(Path("run")))]


def test_ctrl_c_saves_and_says_so_though_it_ends_the_tee_too(model, scans):
    with training(model, scans, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        assert b"SIGINT stopped the run. The run is saved up to step" in process.stderr.read()
    assert_saved()


def test_a_run_outlives_its_output(model, scans):
    keys = ("validation.fraction=0.25", "validation.every=1")  # so that every step prints
    with training(model, scans, *keys, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
        wait_for_steps(process, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dropped_terminal_saves_the_run(model, scans, ranks):
    ours, theirs = pty.openpty()
    keys = (f"--nproc-per-node={ranks}", "data.workers=1")
    with training(model, scans, *keys, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.close(ours)
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    assert_saved()


@pytest.mark.parametrize("ranks", [1, 2])
def test_under_nohup_a_hangup_changes_nothing(model, scans, ranks):
    flag = f"--nproc-per-node={ranks}"
    with training(model, scans, flag, prefix=["nohup"], stdout=subprocess.DEVNULL) as process:
        os.killpg(process.pid, signal.SIGHUP)
        wait_for_steps(process, 10)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM


def corrected(text):
    *lines, last = map(json.loads, text.splitlines())
    return [*lines, last | {"prediction": "Mine"}]


def as_lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


SAVED_AS = {
    "UTF-16": lambda rows: as_lines(rows).encode("utf-16"),
    "UTF-16 with no mark": lambda rows: as_lines(rows).encode("utf-16-le"),
    "a list": lambda rows: json.dumps(rows).encode(),
    "an indented list": lambda rows: json.dumps(rows, indent=2).encode(),
    "no last newline": lambda rows: as_lines(rows).encode(),
    "a slip in the last line": lambda rows: as_lines(rows).replace("Mine", 'Mi"ne').encode(),
    "CR": lambda rows: as_lines(rows).replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("answer", [tiletune.predict, tiletune.evaluate])
def test_a_rerun_never_wipes_corrections(model, scans, answer, save):
    keys, path = {"data": scans, "output_dir": "out"}, Path("out/predictions.jsonl")
    answer(model, keys, max_new_tokens=1)
    path.write_bytes(content := save(corrected(path.read_bytes())))
    with pytest.raises(tiletune.Error, match="edited"):
        answer(model, keys, max_new_tokens=1)
    assert path.read_bytes() == content


def test_zeros_that_a_crash_left_are_dropped(model, scans):
    keys, path = {"data": scans, "output_dir": "out"}, Path("out/predictions.jsonl")
    expected = tiletune.predict(model, keys, max_new_tokens=1)
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    assert tiletune.predict(model, keys, max_new_tokens=1) == expected


def test_a_kill_loses_no_reply_of_rows_that_are_ordered_by_question(model, tmp_path):
    images = read_lines(write_scans(tmp_path / "data", "ABCDEFGH"))
    rows = [row | {"question": f"Field {field}?"} for field in range(4) for row in images]
    keys = {"data": write_rows(tmp_path / "data/rows.jsonl", rows), "train.micro_batch_size": 4}
    expected = tiletune.predict(model, keys, max_new_tokens=1)
    asked, start = [], DecodeBatch.prefill

    def until_killed(slots, prompts, *more):
        if len(asked) == 24 and not Path("killed").exists():
            Path("killed").touch()
            raise KeyboardInterrupt
        asked.extend(prompts)
        return start(slots, prompts, *more)

    with patch.object(DecodeBatch, "prefill", until_killed):
        with pytest.raises(KeyboardInterrupt):
            tiletune.predict(model, keys, output_dir="out", max_new_tokens=1)
        assert len(read_lines(Path("out/predictions.jsonl"))) < 8
        assert tiletune.predict(model, keys, output_dir="out", max_new_tokens=1) == expected
    assert len(asked) == len(rows)


def test_a_plain_run_in_a_sweeps_folder_is_refused(model, scans, command):
    words = ("train", *overrides(model, scans, "sweep", "train.steps=1"))
    assert command(*words, "--multirun", "train.seed=0,1")[0] == 0
    status, said = command(*words)
    assert status == 1 and "holds other runs" in said
    assert command(*words, "--multirun", "train.seed=0,1,2")[0] == 0


def files_with(text, *folders):
    uploaded = [
        Path("run/README.md"),
        *(f for name in folders for f in Path("run", name).iterdir()),
    ]
    return sorted(str(file) for file in uploaded if text.encode() in file.read_bytes())


@pytest.mark.parametrize("size", [16, 8])
def test_nothing_that_is_meant_for_upload_holds_a_local_path(model, train, tmp_path, size):
    base = shutil.copytree(model, tmp_path / "private")
    config = json.loads((base / "config.json").read_text())
    config["_name_or_path"] = config["text_config"]["_name_or_path"] = str(base)
    (base / "config.json").write_text(json.dumps(config))
    keys = (f"model.tile_size={size}", "model.max_tiles=null", "lora.rank=2")
    keys += ("validation.fraction=0.25", "validation.keep_best=true")
    train(*keys, checkpoint=base)
    moved = shutil.copytree("scans", tmp_path / "moved")
    run = train(*keys, "train.steps=2", checkpoint=base, data=moved)
    folders = ["final", "adapter", "best", *["base"] * (size != 16)]
    assert files_with(str(tmp_path), *folders) == []
    run.output_dir.rename("elsewhere")
    assert weights_fingerprint(open_source("elsewhere/adapter"))
    with pytest.raises(tiletune.Error, match=r"does not name one.* --base BASE"):
        open_source(str(shutil.copytree("elsewhere/adapter", "downloaded")))


def test_a_prompt_that_travels_is_named_and_one_key_leaves_it_out(train, capsys):
    keys = ("data.system=Our secret.", "lora.rank=2", "validation.fraction=0.25")
    keys += ("validation.keep_best=true",)
    folders = ("final", "adapter", "best", "base")
    train(*keys)
    assert "the system prompt 'Our secret.'" in capsys.readouterr().out
    assert len(files_with("Our secret", *folders)) == 6
    train(*keys, "checkpoint.save_prompts=false")  # on the finished run
    assert files_with("Our secret", *folders) == []
    shutil.rmtree("run")
    train(*keys, "checkpoint.save_prompts=false")
    assert files_with("Our secret", *folders) == []
    [row] = tiletune.predict("run", data=["scans/0.png"], max_new_tokens=1)
    assert row["system"] == "Our secret."


def test_the_file_stays_whole_until_its_cut_replies_are_made_again(model, scans):
    keys, file = {"data": scans, "output_dir": "out"}, Path("out/predictions.jsonl")
    tiletune.predict(model, max_new_tokens=1, **keys)
    before = file.read_bytes()
    with (
        patch.object(DecodeBatch, "decode_step", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        tiletune.predict(model, max_new_tokens=3, **keys)
    assert file.read_bytes() == before
    tiletune.predict(model, max_new_tokens=1, **keys)
    again = tiletune.predict(model, max_new_tokens=3, **keys)
    assert list(again) == list(
        tiletune.predict(model, max_new_tokens=3, data=scans, output_dir="new")
    )
