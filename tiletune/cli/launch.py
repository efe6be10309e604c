"""Starting ranks on this machine."""

import logging
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from importlib.resources import files

from tiletune.errors import UserError, check_flag

_MOST_RANKS = 512  # on one machine


def ranks_to_start(asked: int | None, default: int | None = None) -> int:
    """0 if this process should do the work itself: it is a rank already, or one is enough."""
    check_flag("--nproc-per-node", asked, _MOST_RANKS)
    check_flag("mesh.tp", default, _MOST_RANKS)
    if "LOCAL_RANK" in os.environ:
        return 0
    import torch

    ranks = asked or default or torch.cuda.device_count()
    return ranks if ranks > 1 else 0


def world_size(ranks: int) -> tuple[int, int]:
    """In all and on this node, if each node starts so many."""
    return _nodes() * ranks, ranks


def _nodes() -> int:
    """A scheduler such as Kubeflow sets RANK for each node, and leaves its ranks to us."""
    if "RANK" not in os.environ:
        return 1
    return int(os.environ.get("PET_NNODES") or os.environ.get("WORLD_SIZE") or 1)


def _rendezvous() -> list[str]:
    if _nodes() == 1:
        return ["--standalone", "--nnodes=1"]
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(f"RANK and WORLD_SIZE describe several nodes. Set {missing[0]} too.")
    names = {"node-rank": "RANK", "master-addr": "MASTER_ADDR", "master-port": "MASTER_PORT"}
    return [f"--nnodes={_nodes()}", *(f"--{f}={os.environ[name]}" for f, name in names.items())]


def run_finetune_here(arguments: Sequence[str]) -> None:
    """Run recipes/finetune.py in this process, as torchrun would in a new one."""
    path, own_arguments = _recipe("finetune"), sys.argv
    sys.argv = [path, *arguments]
    try:
        runpy.run_path(path, run_name="__main__")
    finally:
        sys.argv = own_arguments


def launch(arguments: Sequence[str], ranks: int) -> None:
    """Run `tiletune ARGUMENTS` on each of `ranks` under torchrun, and fail as they do."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // ranks, 1)))
    # torchrun's 30 s is too short to finish a step and save a large model.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    # Its modules set their own levels. A notice of Ctrl-C would break into the ranks' progress bar.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    options = torchrun.parse_args([*_rendezvous(), f"--nproc-per-node={ranks}", _recipe("command")])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        options.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    options.training_script_args = list(arguments)
    try:
        torchrun.run(options)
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


def _recipe(name: str) -> str:
    """Recipes run by path: under `python -m`, a user's own checkpoint/ folder would hide ours."""
    return str(files("tiletune.recipes") / f"{name}.py")
