"""The bar as a terminal of 100 columns shows it. In 80, the speed gives way if it must."""

import io
import time
from contextlib import redirect_stdout, suppress
from unittest.mock import Mock

import pyte

from tests.support.receipts import write_receipts
from tests.support.runs import overrides, run_recipe
from tiletune.display import Display


def screen_after(work, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "100", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with redirect_stdout(written := io.StringIO()):
        work(written)
    screen = pyte.Screen(100, 50)
    pyte.Stream(screen).feed(written.getvalue().replace("\n", "\r\n"))
    return [line.rstrip() for line in screen.display if line.strip()]


def test_it_shows_the_epoch_and_the_rate(idefics3, tmp_path, monkeypatch):
    data = write_receipts(tmp_path / "data", 1, question="?")
    keys = ("train.epochs=2", "optimizer.schedule=constant")
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "run", *keys)
    lines = screen_after(lambda _: run_recipe(pairs), monkeypatch)
    [bar] = (line for line in lines if line.startswith("step"))
    assert all(part in bar for part in ("epoch 2/2", "lr 1.0e-03", "samples/s", "left"))


def test_ctrl_c_leaves_no_line_of_it(monkeypatch):
    def interrupted(terminal):
        display = Display(speaks=True)
        with suppress(KeyboardInterrupt), display.bar("step", 9) as advance:
            advance(1, "loss 1.0")
            terminal.write("^C")  # the terminal's own echo
            time.sleep(0.3)
            raise KeyboardInterrupt
        display.say("Stopped.")

    assert screen_after(interrupted, monkeypatch) == ["Stopped."]


def test_the_bar_appears_at_once_and_its_estimate_leaves_out_the_start_up(monkeypatch, capsys):
    clock = Mock(return_value=0)
    monkeypatch.setattr("tiletune.display.time", Mock(monotonic=clock))
    with Display(speaks=True).bar("row", 100) as advance:
        advance(0, "loading the model")
        assert capsys.readouterr().out == "row 0/100  loading the model\n"
        for clock.return_value, done in ((600, 0), (620, 20)):
            advance(done, "answered")
    assert capsys.readouterr().out.endswith("row 20/100  answered  0:01:20 left\n")
