import json
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.llama_server import free_port
from tests.support.receipts import read_lines
from tests.support.runs import run_command, stored_tensors
from tiletune.config.schema import Config
from tiletune.tools.demo.datasets import draw_receipts

DOCS = Path(__file__).parents[2] / "docs"


def speaking_ascii(model, folder):
    """llama-server refuses a reply that is not UTF-8, as a random model's is."""
    tensors = stored_tensors(model)
    tensors["lm_head.weight"][len(range(ord("!"), ord("~"))) :] = 0
    save_file(tensors, shutil.copytree(model, folder) / "model.safetensors", {"format": "pt"})
    return folder


def test_the_tutorial_runs(idefics3, teachers, program, tmp_path):
    program("llama-server")
    page = (DOCS / "tutorial.md").read_text()
    _, *steps, distilling = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    [rows] = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    names = re.findall(r"\w+\.jpg", rows)
    for seed, split in enumerate(("train", "test", "new")):
        folder = tmp_path / "receipts" / split
        folder.mkdir(parents=True)
        if split != "new":
            (folder / "metadata.jsonl").write_text(rows)
        for name, (image, _) in zip(names, draw_receipts(len(names), seed), strict=True):
            image.save(folder / name)
    settings = [
        f"MODEL={speaking_ascii(idefics3('smolvlm'), tmp_path / 'model')}",
        f"SIZES=8,24 BEST=24 NUMERICS=llama.cpp-b9222 PORT={free_port()}",
        f"export PATH={Path(sys.executable).parent}:$PATH no_proxy=127.0.0.1 LLAMA_ARG_THREADS=1",
        "trap 'kill $SERVER 2> /dev/null || true' EXIT",
    ]
    steps += [f"MODEL={teachers('idefics3')}", distilling]
    done = run_command(["bash", "-ec", "\n".join([*settings, *steps])], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    runs = tmp_path / "runs"
    assert "agreement with the teacher" in done.stdout
    [scores] = json.loads((runs / "test" / "scores.json").read_text())
    assert (scores["tile_size"], *scores["fields"], *scores["groups"]) == (
        24,
        "date",
        "total",
        "scan",
        "photo",
    )
    assert (runs / "sweep" / "compare.png").exists() and (runs / "test" / "report.html").exists()
    assert [row["file_name"] for row in read_lines(runs / "new" / "predictions.jsonl")] == names
    assert json.loads((tmp_path / "answer.json").read_text())["choices"][0]["message"]["content"]


def test_every_config_key_is_documented():
    pages = (DOCS / "configuration.md").read_text() + (DOCS / "data.md").read_text()
    sections = {name: keys for name, keys in asdict(Config()).items() if isinstance(keys, dict)}
    keys = [f"{section}.{key}" for section, names in sections.items() for key in names]
    assert [key for key in keys if f"`{key}" not in pages] == []
