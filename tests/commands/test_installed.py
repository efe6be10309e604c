"""The package as users install it, run from a folder that has a checkpoint/ of its own."""

import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.oracle import load_transformers
from tests.support.runs import run_command, write_dataset

ROOT = Path(__file__).parents[2]
SOURCES = ("checkpoint", "configs", "dtensor_ext", "recipes", "scripts", "tiletune")
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """Into a new environment that sees our dependencies, but not the checkout."""
    venv.create(folder / "env", symlinks=True)
    [packages] = (folder / "env").glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    command = [folder / "env/bin/python", *PIP[1:], "install", "--ignore-installed", *OFFLINE]
    subprocess.run([*command, requirement], check=True, cwd=folder)
    shutil.rmtree(folder / "repository")
    (folder / "checkpoint").mkdir()
    return folder / "env/bin/tiletune"


@pytest.fixture
def train_every_family(shallow, idefics3, llava, tmp_path):
    def train(tiletune):
        for name, model in {"a": shallow(), "b": idefics3("smolvlm"), "c": llava()}.items():
            (tmp_path / name).symlink_to(model)
        keys = ["checkpoint.path=a,b,c", f"data.path={write_dataset(tmp_path)}", "output_dir=runs"]
        flags = ["--multirun", "--nproc-per-node=1", "--config=11b_lora", "data.workers=0"]
        done = run_command([tiletune, "train", *flags, *keys], cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        assert len(list(tmp_path.glob("runs/*/adapter/adapter_config.json"))) == 3

    return train


def finished(log):
    with open(log) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return file.read()


def test_the_demo_learns_and_every_family_trains_from_a_wheel(
    repository, train_every_family, tmp_path
):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository], check=True)
    tiletune = install(next(tmp_path.glob("*.whl")), tmp_path)
    log = os.environ.get("TILETUNE_TEST_DEMO_LOG")  # of the whole demo, which .ci/run has started
    done = run_command([tiletune, "demo", *["--steps=2"] * bool(log)], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    said = finished(log) if log else done.stdout
    trained, resized, tuned = map(float, re.findall(r"([\d.]+)%$", said, re.MULTILINE))
    assert trained > 15 and tuned > max(trained, resized) + 30  # chance is 10
    load_transformers(tmp_path / "tiletune-demo" / "tile-112" / "final")
    train_every_family(tiletune)


def test_every_family_trains_from_a_git_url(repository, train_every_family, tmp_path):
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *words], check=True)
    tiletune = install(f"git+{repository.as_uri()}", tmp_path)
    train_every_family(tiletune)
