"""Starting ranks on this machine."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec


def default_ranks() -> int:
    import torch

    return torch.cuda.device_count() or 1


def launch(recipe: str, arguments: Sequence[str], ranks: int) -> None:
    """Run recipes/RECIPE.py under torchrun, and exit as it does if it fails."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # By path: under `python -m`, a user's own checkpoint/ folder would shadow our package.
    spec = find_spec(f"tiletune.recipes.{recipe}")
    assert spec is not None and spec.origin is not None
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // ranks, 1)))
    # torchrun's 30 s is too short to finish a step and save a large model.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.run(
            run.parse_args(["--standalone", f"--nproc-per-node={ranks}", spec.origin, *arguments])
        )
    except SignalException as stopped:
        raise SystemExit(128 + stopped.sigval) from None
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        if failure.exitcode < 0:
            raise SystemExit(
                f"error: Rank {rank} was killed by {failure.signal_name()}. If memory ran out, "
                "`tiletune plan` finds settings that fit. The same command resumes."
            ) from None
        raise SystemExit(failure.exitcode) from None
