import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, *args)` calls the function on a shared group of two ranks."""
    groups = {}
    yield lambda size, gpus=False: groups.setdefault((size, gpus), Ranks(size, gpus))
    for group in groups.values():
        group.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(**options)` is a shared, read-only folder from tests.support.tiny.write_checkpoint."""
    from tests.support.tiny import write_checkpoint

    folders = {}

    def checkpoint(**options):
        key = repr(sorted(options.items()))
        if key not in folders:
            folders[key] = write_checkpoint(tmp_path_factory.mktemp("tiny"), **options)
        return folders[key]

    return checkpoint
