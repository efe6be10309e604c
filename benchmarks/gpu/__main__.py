"""LoRA and prediction speed on one GPU: tiletune beside transformers + PEFT and Unsloth."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from benchmarks.gpu.flops import flops_per_sample, peak_tflops
from benchmarks.gpu.inputs import MODELS, Inputs, write_inputs
from benchmarks.gpu.process import RunError
from benchmarks.gpu.report import OURS, PEERS, Report
from benchmarks.gpu.runs import Peer, run_prediction, run_tiletune
from benchmarks.gpu.workloads import PREDICTIONS, WORKLOADS, Workload
from tiletune.exiting import clean_exit


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *PREDICTIONS],
        default=[*WORKLOADS, *PREDICTIONS],
    )
    add("--peers", nargs="*", choices=PEERS, help="(default: whichever can be the faster one)")
    add("--steps", type=int, help="timed steps, after at most as many of warm-up")
    add(
        "--checkpoints",
        nargs="+",
        action="extend",
        type=_checkpoint,
        default=[],
        metavar="MODEL=DIR",
        help=f"your own folder for {', '.join(MODELS)}. If it has no weights, they are random",
    )
    add("--unsloth-python", type=_program, default=sys.executable, metavar="PATH")
    inherited = os.environ.get("PYTHONPATH", "")
    add("--peer-pythonpath", default=inherited, metavar="PATHS", help="both peers' PYTHONPATH")
    add("--peak-tflops", type=float, help="of the GPU in bf16, for MFU (default: by its name)")
    add("--scratch", type=_folder, metavar="DIR", help="all the random weights need 48 GB there")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each run (default: 300)")
    args = parser.parse_args(arguments)
    for name in ("steps", "peak_tflops", "timeout"):
        if (value := getattr(args, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    return args


def _folder(path: str) -> Path:
    if not Path(path).is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a folder")
    return Path(path).absolute()


def _checkpoint(argument: str) -> tuple[str, Path]:
    model, _, path = argument.partition("=")
    if model not in MODELS or not path:
        raise argparse.ArgumentTypeError(
            f"{argument} is not MODEL=DIR, where MODEL is one of {', '.join(MODELS)}"
        )
    return model, _folder(os.path.expanduser(path))  # not every shell expands ~ after =


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(path)  # resolving a virtual environment's link would leave it


def run_peers(
    peers: Sequence[Peer],
    inputs: Mapping[Workload, Inputs],
    report: Report,
    timeout: float,
    only_the_faster: bool = False,
) -> None:
    """One at a time, and only once all have finished importing."""
    ready, deadline = [], time.monotonic() + timeout
    for peer in peers:
        try:
            if peer.wait_for_imports(max(round(deadline - time.monotonic()), 1)):
                ready.append(peer)
            else:
                report.note(f"{peer.name} is skipped: it is not installed.")
        except RunError as error:
            peer.close()
            report.note(f"{peer.name} is skipped, since importing it failed: {error}")
    for peer in ready:
        pending = list(peer.workload.cases)
        try:
            has_unsloth = all(report.has(case, "Unsloth") for case in pending)
            if only_the_faster and peer.workload.unsloth_leads and has_unsloth:
                continue
            for case, result in peer.run(inputs[peer.workload], timeout):
                pending.remove(case)
                if result:
                    report.add(case, peer.name, result)
                else:
                    report.note(f"{case.title}: {peer.name} ran out of memory.")
        except RunError as error:
            report.note(f"{pending[0].title}: {peer.name} failed: {error}")
        finally:
            peer.close()


def run_ours(
    inputs: Mapping[Workload, Inputs], scratch: Path, report: Report, timeout: float
) -> bool:
    """Whether every run succeeded."""
    succeeded = True
    cases = [(workload, case) for workload in inputs for case in workload.cases]
    for index, (workload, case) in enumerate(cases):
        output_dir = scratch / f"{OURS}-{index}"
        try:
            result = run_tiletune(workload, case, inputs[workload], output_dir, timeout)
            report.add(case, OURS, result)
        except RunError as error:
            report.note(f"{case.title}: {OURS} failed: {error}")
            succeeded = False
    return succeeded


def main(arguments: Sequence[str] | None = None) -> int:
    args, started = parse_arguments(arguments), time.monotonic()
    workloads = [workload for name, workload in WORKLOADS.items() if name in args.workloads]
    if args.steps:
        workloads = [workload.with_timed_steps(args.steps) for workload in workloads]
    report = Report([case for workload in workloads for case in workload.cases])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    peak = None if device == "CPU" else args.peak_tflops or peak_tflops(device)
    if device != "CPU" and not peak:
        report.note(f"Give --peak-tflops for MFU on the {device}.")
    print(f"{device}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}", flush=True)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.scratch)))
        peers = []
        for index, workload in enumerate(workloads):  # they import while the inputs are written
            for name in reversed(PEERS) if args.peers is None else dict.fromkeys(args.peers):
                python = args.unsloth_python if name == "Unsloth" else sys.executable
                folder = scratch / f"{name}-{index}"
                peer = Peer(name, workload, folder, python, args.peer_pythonpath)
                peers.append(stack.enter_context(closing(peer)))
        predictions = {name: own for name, own in PREDICTIONS.items() if name in args.workloads}
        models = {prediction.model for prediction in predictions.values()}
        inputs, checkpoints = write_inputs(scratch, workloads, models, dict(args.checkpoints))
        per_workload = {workload: flops_per_sample(inputs[workload]) for workload in workloads}
        flops = {case: per_workload[w] for w in workloads for case in w.cases}
        print(f"Wrote the inputs in {time.monotonic() - started:.0f} s", flush=True)
        run_peers(peers, inputs, report, args.timeout, only_the_faster=args.peers is None)
        succeeded = run_ours(inputs, scratch, report, args.timeout)
        if workloads:
            print(f"\n{report.markdown(flops, peak)}\n", flush=True)
        for name, prediction in predictions.items():
            try:
                line = run_prediction(
                    prediction, checkpoints[prediction.model], scratch / name, args.timeout
                )
            except RunError as error:
                line, succeeded = f"It failed: {error}", False
            print(f"predict, {prediction.title}. {line}", flush=True)
    print(f"Total: {time.monotonic() - started:.0f} s")
    return 0 if succeeded else 1


if __name__ == "__main__":
    # The trainers are in sessions of their own, so only unwinding `main` ends them.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    with clean_exit():
        sys.exit(main())
