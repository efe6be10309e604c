"""How long `tiletune predict` takes to its first line on a short and a long PDF, and its memory.

python -m benchmarks.large_pdf [--pages N ...] [--checkpoint MODEL] [KEY=VALUE ...]
"""

import argparse
import io
import tempfile
from pathlib import Path

import img2pdf
from PIL import Image, ImageDraw

from benchmarks.large_dataset import until_written, write_tiny_model


def scanned_page(number: int) -> bytes:
    """A4 at 100 dpi, as a JPEG."""
    page, content = Image.new("L", (827, 1169), 240), io.BytesIO()
    text = f"Invoice {number}\n\n" + f"Tiles, {number} boxes at 12.50\n" * 12
    ImageDraw.Draw(page).multiline_text((60, 60), text, fill=0, font_size=48)
    page.save(content, "JPEG", dpi=(100, 100))
    return content.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--checkpoint", help="default: a tiny random model")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        checkpoint = args.checkpoint or write_tiny_model(Path(temporary, "model"))
        print(f"{'pages':>6} {'file, MB':>9} {'first line, s':>14} {'CPU, s':>7} {'peak, MB':>9}")
        for run, pages in enumerate(args.pages):
            data, output = Path(temporary, f"{run}.pdf"), Path(temporary, str(run))
            size = data.write_bytes(img2pdf.convert([scanned_page(n + 1) for n in range(pages)]))
            keys = f"checkpoint.path={checkpoint}", f"data.path={data}", f"output_dir={output}"
            seconds, cpu, peak = until_written(
                ["predict", "--max-new-tokens=8", *keys, *args.keys],
                output / "predictions.jsonl",
                output.with_suffix(".log"),
            )
            print(f"{pages:>6,} {size / 1e6:>9.1f} {seconds:>14.1f} {cpu:>7.1f} {peak / 1e6:>9.0f}")


if __name__ == "__main__":
    main()
