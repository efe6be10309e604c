import shutil
from dataclasses import replace
from functools import cache

import pytest

from checkpoint.assets.bundle import Assets
from checkpoint.open import describe
from tests.data.rows import ACCENTED, DATE
from tests.support.tiny import PHOTOS
from tiletune.config.schema import DataConfig
from tiletune.data.processor import Processor
from tiletune.models.registry import family_of


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TILETUNE_CACHE", str(folder))
    return folder


@pytest.fixture
def folder(tmp_path):
    """An empty dataset's folder, with its images."""
    (tmp_path / "img").mkdir()
    shutil.copy(PHOTOS[0], tmp_path / "img/dog.jpg")
    shutil.copy(PHOTOS[1], tmp_path / ACCENTED)
    return tmp_path


@pytest.fixture(scope="session")
def make_processor(tiny):
    """`template=""` is a checkpoint without one. Other keywords are data.* keys."""

    @cache
    def make(template=None, real=False, tile_size=None, max_tiles=None, **keys):
        description = describe(str(tiny(real_tokenizer=True) if real else tiny()))
        files = dict(description.assets.files)
        if template is not None:
            files.pop("chat_template.json", None)
            files["chat_template.jinja"] = template.encode()
        spec = description.spec.resized(tile_size, max_tiles)
        description = replace(description, spec=spec, assets=Assets(description.folder, files))
        description = family_of(spec).with_image_fit(description, keys.get("image_fit"))
        return Processor(description, DataConfig(**keys), DATE)

    return make
