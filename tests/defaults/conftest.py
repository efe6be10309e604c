"""These tests set only the keys that they must, so that the defaults are what runs."""

import numpy as np
import pytest
from PIL import Image

import tiletune
from tests.support.receipts import write_rows
from tiletune.cli import main

EVERYTHING = "train.trainable=[encoder,fusion,decoder]"


def write_scans(folder, answers, seed=0, questions=1, **columns):
    """metadata.jsonl, with an image of noise for each answer."""
    folder.mkdir(parents=True)
    rows = []
    for index, answer in enumerate(answers):
        noise = np.random.RandomState([seed, index]).randint(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(noise).save(folder / f"{index}.png")
        rows += [{"file_name": f"{index}.png", "answer": answer, **columns}] * questions
    return write_rows(folder / "metadata.jsonl", rows)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(idefics3):
    return idefics3("smolvlm")


@pytest.fixture
def scans(tmp_path):
    return write_scans(tmp_path / "scans", ["Red", "Blue", "Teal", "Pink"], question="Colour?")


@pytest.fixture
def train(model, scans, tmp_path):
    """Later keys win."""

    def run(*keys, **sections):
        given = {"checkpoint": model, "data": scans, "output_dir": tmp_path / "run"}
        return tiletune.train(given, "model.max_tiles=1", "data.workers=0", *keys, **sections)

    return run


@pytest.fixture
def command(capsys):
    """Its exit status, and all that it printed."""

    def run(*words):
        capsys.readouterr()
        try:
            main(list(map(str, words)))
        except SystemExit as ending:
            return ending.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run
