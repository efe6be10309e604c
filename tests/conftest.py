import os
import shutil
import time
from functools import cache

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# A GPU would make every command default to 16 bits, and several would make it start ranks.
if not os.environ.get("TILETUNE_TEST_GPUS"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

from tests.support.ranks import Ranks


def pytest_configure():
    # Ranks outnumber the cores, and collectives take less CPU if a woken thread preempts no other.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """The watchdog's tests mostly sleep, so they go beside some that can use both cores."""
    sleepy = [item for item in items if item.path.name == "test_watchdog.py"]
    items[:] = [item for item in items if item not in sleepy]
    busy = (index for index, item in enumerate(items) if item.path.name == "test_compile.py")
    place = next(busy, len(items))
    items[place:place] = sleepy


def pytest_runtest_logreport(report):
    """pytest shows the causes only as it ends, and a rented GPU may be gone by then."""
    if report.failed and os.environ.get("TILETUNE_TEST_GPUS"):
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(scope="session")
def rank_groups():
    groups = {}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture(scope="session")
def ranks(rank_groups):
    """`ranks(2).run(function, *args)` calls the function on a shared group of two ranks."""

    def group(size, gpus=False):
        new = Ranks(size, gpus)
        return rank_groups.setdefault((size, new.use_gpus), new)

    return group


@pytest.fixture(scope="module", autouse=True)
def close_idle_ranks(rank_groups):
    """Idle ranks poll, which slows every other test. A closed group restarts when it is needed."""
    started = time.monotonic()
    yield
    for group in rank_groups.values():
        if group.last_used < started:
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


@pytest.fixture(scope="session")
def shallow(tiny):
    """As `tiny`, with one layer of each kind, for tests of what a run does around its model."""

    def checkpoint(text=(), vision=(), **options):
        text = {"num_hidden_layers": 2, "cross_attention_layers": [0], **dict(text)}
        vision = {"num_hidden_layers": 1, "intermediate_layers_indices": [0], **dict(vision)}
        return tiny(text=text, vision=vision, **options)

    return checkpoint


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    """`idefics3(variant)` is a shared, read-only folder. tests.support.idefics3 lists them."""
    from tests.support.idefics3 import VARIANTS, write_idefics3

    return cache(lambda name: write_idefics3(tmp_path_factory.mktemp(name), **VARIANTS[name]))


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    """`llava(**options)` is a shared, read-only folder."""
    from tests.support.llava import write_llava

    return cache(lambda **options: write_llava(tmp_path_factory.mktemp("llava"), **options))


@pytest.fixture(scope="session")
def gemma3(tmp_path_factory):
    """`gemma3(**options)` is a shared, read-only folder."""
    from tests.support.gemma3 import write_gemma3

    return cache(lambda **options: write_gemma3(tmp_path_factory.mktemp("gemma3"), **options))


@pytest.fixture(scope="session")
def qwen3_vl(tmp_path_factory):
    """`qwen3_vl(**options)` is a shared, read-only folder."""
    from tests.support.qwen3_vl import write_qwen3_vl

    return cache(lambda **options: write_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"), **options))


@pytest.fixture(scope="session")
def model_of(tiny, idefics3, llava, gemma3, qwen3_vl):
    """`model_of(family, **options)` is that family's tiny checkpoint."""
    writers = {"mllama": tiny, "idefics3": lambda: idefics3("smolvlm"), "llava": llava}
    writers |= {"gemma3": gemma3, "qwen3_vl": qwen3_vl}
    return lambda family, **options: writers[family](**options)


@pytest.fixture(scope="session")
def program():
    """`program(name)` is its path. Away from CI, a machine that lacks it skips the test."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
        return path

    return find


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A folder of images, and nothing else."""
    from tests.support.receipts import write_receipts

    labels = write_receipts(tmp_path_factory.mktemp("data") / "scans", 6)
    labels.unlink()
    return labels.parent


@pytest.fixture(scope="session")
def teachers(model_of, shallow, scans, tmp_path_factory):
    """`teachers(family)` has learned to end its replies, which a random model never does."""
    from tests.support.receipts import write_rows
    from tests.support.runs import overrides, run_recipe

    folders = {}

    def teacher(family):
        if family not in folders:
            base = shallow() if family == "mllama" else model_of(family)
            folder = tmp_path_factory.mktemp(family)
            rows = [
                {"image": str(image), "question": "Total?", "answer": "ab"[index % 2] * 2}
                for index, image in enumerate(sorted(scans.iterdir()))
            ]
            data = write_rows(folder / "rows.jsonl", rows)
            keys = (
                "train.trainable=[encoder,fusion,decoder]",
                "train.steps=40",
                "optimizer.lr=1e-2",
                "checkpoint.every=0",
            )
            run_recipe(overrides(base, data, folder / "run", *keys))
            folders[family] = folder / "run" / "final"
        return folders[family]

    return teacher
