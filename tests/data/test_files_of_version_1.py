"""What release 002c9a1 began resumes on files that are now read another way."""

import io
import tarfile

import numpy as np
import pytest
import xxhash
from PIL import Image

from checkpoint.open import describe
from tests.data.rows import DATE, write
from tests.support.documents import encoded
from tiletune.config.schema import DataConfig
from tiletune.data.conversation import ImageRef
from tiletune.data.dataset import open_dataset
from tiletune.data.files.image_file import content_of, decode
from tiletune.data.processor import Processor
from tiletune.migrations.files_v1 import keep_files
from tiletune.migrations.rows_v1 import OldUnansweredReader, reopen_dataset

PDF = b"%PDF-1.4 That release opened no PDF"
IMAGE = b"P5 1 1 255 \x80"


def tiff(*greys):
    first, *others = (Image.new("L", (2, 2), grey) for grey in greys)
    first.save(content := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    return content.getvalue().ljust(1000, b"\0")  # a file's size is in the fingerprint


def tar(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def row(image, **columns):
    return {"image": image, "question": "Q", "answer": "A", **columns}


FILES = {"a.tif": tiff(10, 20), "b.pdf": PDF, "c.jfif": IMAGE, "d": IMAGE, "e.ppm": IMAGE}
ROWS = [
    *map(row, [*FILES, "a.tif#page=2", "c"]),
    row("a.tif", question="<image> or <image>?"),
    row("e.ppm", source="b.pdf"),
    row(None, source="b.pdf"),
]
SHARD = {
    "0.ppm": IMAGE,
    "0.pdf": PDF,
    "0.txt": b"A",
    "1.ppm": IMAGE,
    "2.pdf": PDF,
    "2.json": b'{"question": "Q", "answer": "A"}',
}
CAPTIONS = {"a.txt": "A", "b.txt": "B", "c.txt": "C", "e.gt.txt": "E"}
# Each with the fingerprint that the release gives it, and the numbers of its good rows.
DATASETS = {
    "rows": (
        FILES | {"a.jsonl": ROWS, "b.xlsx": "?"},
        "96818096a772413ecf99267a95022db8",
        [1, 3, 4, 5, 9, 10],
    ),
    "captions": (FILES | CAPTIONS, "2de2e39c21a3b69211deef9089743d46", [1]),
    "shards": (
        {"a.tar": tar(SHARD) + tar({"3.ppm": IMAGE, "3.txt": b"B"})},
        "4fe9575ae3499d2d76724e712f61f997",
        [1, 3],
    ),
    "images to predict": (FILES | {"b.xlsx": "?"}, "5aa4efeab75613a38bdabcfdb58c9f53", [1, 3]),
    "shards to predict": ({"a.tar": tar(SHARD)}, "9fc7567f2320dd00f19a67413f59e20b", [1, 3]),
}


@pytest.fixture
def stored(shallow, tmp_path):
    config = DataConfig(str(tmp_path), bad_rows="skip")
    keep_files(config)
    return config, Processor(describe(str(shallow())), config, DATE)


@pytest.mark.parametrize("name", DATASETS)
def test_it_gets_the_rows_that_it_started_with(name, stored, tmp_path):
    files, fingerprint, numbers = DATASETS[name]
    for file, content in files.items():
        write(tmp_path / file, content)
    if name.endswith("predict"):
        dataset = open_dataset(*stored, OldUnansweredReader)
    else:
        dataset = reopen_dataset(*stored, [fingerprint])
    assert [int(row.origin.rpartition(":")[2]) for row in dataset] == numbers
    assert dataset.fingerprint == fingerprint


def test_it_gets_the_pixels_and_digests_that_it_started_with(stored):
    twelve_bits = encoded(Image.fromarray(np.full((2, 2), 4095, np.uint16)), "PNG")
    for content, grey in ((FILES["a.tif"], 10), (twelve_bits, 16)):
        assert decode(ImageRef("a", content), stored[1].decoding).getpixel((0, 0)) == (grey,) * 3
        assert content_of(ImageRef("a", content)) == xxhash.xxh3_128_intdigest(content)
