"""How often stock llama.cpp gives the same reply as tiletune, on images that are not square.

It fine-tunes SmolVLM-256M to read a generated code, once for each numerics, and serves every
fine-tune in every llama-server that is given. The same command resumes.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

import tiletune
from benchmarks.llama_server import serving
from tiletune.cli import main as run_command

_QUESTION = "What is the code?"
_TRAINING_IMAGES, _TEST_IMAGES, _LONGEST_REPLY = 160, 100, 12
_CHARACTERS = "ABCDEFGHJKLMNPRSTUVWXYZ0123456789"
_FLAGS = ("--threads", "1", "--ctx-size", "2048", "--parallel", "1", "--no-warmup")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    add = parser.add_argument
    add("output", type=Path, metavar="OUT")
    add("--servers", nargs="+", default=["llama-server"], metavar="PROGRAM")
    add("--numerics", nargs="+", default=["llama.cpp", "llama.cpp-b9222", "transformers"])
    add("--dtypes", nargs="+", default=["float32"], help="of the GGUF files")
    add("--tile-size", type=int, default=128)
    add("--max-tiles", type=int, default=1)
    add("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="more keys for training")
    args = parser.parse_args()

    train = _write_images(args.output / "train", _TRAINING_IMAGES)
    test = _write_images(args.output / "test", _TEST_IMAGES)
    for numerics in args.numerics:
        folder = args.output / f"{numerics}-{args.tile_size}-{args.max_tiles}"
        keys = [f"model.tile_size={args.tile_size}", f"model.max_tiles={args.max_tiles}"]
        keys += [f"model.numerics={numerics}", f"data.path={train}", f"output_dir={folder / 'run'}"]
        run_command(["train", "--config=smolvlm_lora", "optimizer.lr=3e-4", *keys, *args.keys])
        model = str(folder / "run" / "final")
        rows = tiletune.predict(
            "train.precision=fp32",
            checkpoint=model,
            data=test,
            output_dir=folder / "predicted",
            max_new_tokens=_LONGEST_REPLY,
        )
        ours, answers = ([row[key].strip() for row in rows] for key in ("prediction", "answer"))
        print(f"{numerics}, in tiletune: {_equal(ours, answers)} of {len(rows)} right")
        for dtype, program in product(args.dtypes, args.servers):
            if not (files := folder / dtype).exists():
                run_command(["convert", model, str(files), "--to=gguf", f"--dtype={dtype}"])
            theirs = _served(files, program, rows)
            print(
                f"{numerics}, as {dtype} in {program}: {_equal(theirs, answers)} right, "
                f"{_equal(theirs, ours)} the same as in tiletune",
                flush=True,
            )


def _write_images(folder: Path, count: int) -> Path:
    """JPEG files of an eight-character code, 2 to 6 times as wide as tall. Returns their rows."""
    folder.mkdir(parents=True, exist_ok=True)
    draws, rows = random.Random(folder.name), []
    for index in range(count):
        height, code = draws.randint(60, 300), "".join(draws.choices(_CHARACTERS, k=8))
        width = int(height * draws.uniform(2, 6))
        paper, ink = (tuple(draws.randint(low, low + 70) for _ in "RGB") for low in (185, 0))
        image = Image.new("RGB", (width, height), paper)
        font = ImageFont.load_default(min(height * 0.8, width / 7) * draws.uniform(0.7, 1))
        centre = width * draws.uniform(0.42, 0.58), height * draws.uniform(0.42, 0.58)
        ImageDraw.Draw(image).text(centre, code, ink, font, anchor="mm")
        image.save(folder / f"{index}.jpg", quality=90)
        rows.append({"image": f"{index}.jpg", "question": _QUESTION, "answer": code})
    (path := folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def _served(files: Path, program: str, rows: list[dict[str, Any]]) -> list[str]:
    with serving(files, *_FLAGS, program=program) as server:
        replies = [
            server.ask(_QUESTION, Path(row["images"][0]), max_tokens=_LONGEST_REPLY) for row in rows
        ]
    return [reply["choices"][0]["message"]["content"].strip() for reply in replies]


def _equal(first: list[str], second: list[str]) -> int:
    return sum(a == b for a, b in zip(first, second, strict=True))


if __name__ == "__main__":
    main()
