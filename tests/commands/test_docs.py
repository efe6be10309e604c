import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from tests.support.runs import run_command
from tests.support.tiny import PHOTOS
from tiletune.config import Config

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tutorial_runs(tiny, tmp_path):
    page = (DOCS / "tutorial.md").read_text()
    _, *steps = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    [table] = re.findall(r"```csv\n(.*?)```", page, re.DOTALL)
    for split in ("train", "test"):
        folder = tmp_path / "receipts" / split
        folder.mkdir(parents=True)
        (folder / "metadata.csv").write_text(table)
        for name in re.findall(r"^\S+\.jpg", table, re.MULTILINE):
            Image.open(PHOTOS[0]).resize((80, 60)).save(folder / name)
    settings = f"MODEL={tiny()} OLD=28 NEW=42 PATH={Path(sys.executable).parent}:$PATH"
    done = run_command(["bash", "-ec", "\n".join([settings, *steps])], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    scores = json.loads((tmp_path / "runs" / "after" / "scores.json").read_text())
    assert [row["tile_size"] for row in scores] == [28, 42]


def test_every_config_key_is_documented():
    pages = (DOCS / "configuration.md").read_text() + (DOCS / "data.md").read_text()
    sections = {name: keys for name, keys in asdict(Config()).items() if isinstance(keys, dict)}
    keys = [f"{section}.{key}" for section, names in sections.items() for key in names]
    assert [key for key in keys if f"`{key}" not in pages] == []
