"""How long `tiletune train` takes to its first step on a large JSONL file, and in how much memory.

python -m benchmarks.large_dataset [--rows N] [--nproc-per-node N]
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from PIL import Image

IMAGE_FILES = 20_000
WORDS = ("red", "tile", "crack", "left", "of", "the", "sign", "two", "dogs", "café", "beside", "a")


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all processes, which other work on the machine hardly changes
    peak_bytes: int  # of the largest process


def write_images(folder: Path) -> None:
    content = io.BytesIO()
    Image.effect_noise((64, 48), 50).convert("RGB").save(content, "JPEG")
    folder.mkdir()
    for index in range(IMAGE_FILES):
        (folder / f"{index}.jpg").write_bytes(content.getvalue())


def write_rows(path: Path, rows: int) -> None:
    """Distinct chat rows of about 430 bytes, each with an image."""
    generator = random.Random(0)
    phrases = [" ".join(generator.choices(WORDS, k=25)) for _ in range(1000)]
    with path.open("w") as file:
        for index in range(rows):
            question, answer = generator.choices(phrases, k=2)
            content = [{"type": "image"}, {"type": "text", "text": f"{index}: {question}?"}]
            messages = [
                {"role": "user", "content": content},
                {"role": "assistant", "content": answer},
            ]
            image = f"images/{generator.randrange(IMAGE_FILES)}.jpg"
            file.write(json.dumps({"messages": messages, "images": [image]}) + "\n")


def first_step(checkpoint: Path, data: Path, ranks: int) -> Measurement:
    output = data.with_suffix(".out")
    arguments = [
        *("train", f"--nproc-per-node={ranks}"),
        *(f"checkpoint.path={checkpoint}", f"data.path={data}", f"output_dir={output}"),
        *("train.steps=1", "train.batch_size=4"),
    ]
    return until_written(arguments, output / "metrics.jsonl", data.with_suffix(".log"))


def until_written(arguments: list[str], file: Path, log: Path) -> Measurement:
    """Runs tiletune until it writes to `file`."""
    command = [str(Path(sys.executable).with_name("tiletune")), *arguments]
    start, cpu, peak = time.monotonic(), 0.0, 0
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as run:
        while run.poll() is None and not (file.exists() and file.stat().st_size):
            with suppress(psutil.NoSuchProcess):
                launcher = psutil.Process(run.pid)
                processes = [launcher, *launcher.children(recursive=True)]
                peak = max(peak, *(process.memory_info().rss for process in processes))
                # User and system time, of each and of its children that have ended.
                cpu = max(cpu, sum(sum(process.cpu_times()[:4]) for process in processes))
            time.sleep(0.1)
        seconds = time.monotonic() - start
        run.terminate()
    if not (file.exists() and file.stat().st_size):
        sys.exit(f"The run failed:\n{log.read_text()}")
    return Measurement(seconds, cpu, peak)


def write_tiny_model(folder: Path) -> Path:
    program = "import sys, tests.support.tiny as tiny; tiny.write_checkpoint(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, folder], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--nproc-per-node", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="default: a tiny random model")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoint = args.checkpoint or write_tiny_model(folder / "model")
        write_images(folder / "images")
        print(f"{'rows':>10} {'file, MB':>9} {'first step, s':>14} {'CPU, s':>7} {'peak, MB':>9}")
        results = []
        for rows in (args.rows // 10, args.rows):
            data = folder / f"{rows}.jsonl"
            write_rows(data, rows)
            results.append(first_step(checkpoint, data, args.nproc_per_node))
            seconds, cpu, peak = results[-1]
            size = data.stat().st_size
            times = f"{seconds:>14.1f} {cpu:>7.1f}"
            print(f"{rows:>10,} {size / 1e6:>9.0f} {times} {peak / 1e6:>9.0f}", flush=True)

    tenth, whole = results
    growth = (whole.peak_bytes - tenth.peak_bytes) / (args.rows - args.rows // 10)
    print(
        f"Ten times the rows take {whole.cpu_seconds / tenth.cpu_seconds:.1f} times the CPU time."
    )
    print(f"A row has {size / args.rows:.0f} bytes on disk, and adds {growth:.0f} to the memory.")


if __name__ == "__main__":
    main()
