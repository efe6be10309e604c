"""Everything that needs a GPU, in one command from the checkout: python scripts/check_gpus.py

Compares varlen attention, cuDNN's attention and bf16 with their references, and steps that are
replayed from CUDA graphs with eager ones. It makes a capture fail and memory run out. It trains,
saves, resumes, offloads, runs NF4 and evaluates over NCCL, and then runs a short benchmark. With
one GPU, two ranks share it. It needs no network. Further arguments go to the benchmark, such as
--scale 2 for a larger model.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

_TESTS = [
    "tests/smoke",
    # Without a GPU this case does not exist, so pytest fails instead of skipping it.
    "tests/checkpoint/test_resumable.py"
    "::test_save_returns_before_the_disk_does_and_later_changes_stay_out[cuda]",
]
# Ranks that hang cost minutes for each case, so a worker stops at its second failure.
_PYTEST = ["pytest", "-v", "--tb=short", "--maxfail=2", "--dist=worksteal"]
_SMALL_MODEL = ["--scale", "4", "--mixes", "mixed", "--skip-growth"]


def _workers() -> int:
    """Tests mostly wait for processes to start. Each worker keeps up to five on the GPU."""
    gibibytes = int(torch.cuda.get_device_properties(0).total_memory) // 2**30
    return max(min(len(os.sched_getaffinity(0)) // 4, gibibytes // 6, 4), 1)


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} can use no GPU here. See `nvidia-smi`.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, {gpus}")
    checks = {
        "tests": [*_PYTEST, f"--numprocesses={_workers()}", *_TESTS],
        "benchmark": ["benchmarks.throughput", *_SMALL_MODEL, *sys.argv[1:]],
    }
    verdicts, environment = [], {**os.environ, "TILETUNE_TEST_GPUS": "1"}
    for name, command in checks.items():
        print(f"\n## {name}\n", flush=True)
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", *command], cwd=Path(__file__).parents[1], env=environment
        )
        verdicts.append((name, done.returncode != 0, time.monotonic() - began))
    print("\n## Report\n")
    for name, failed, seconds in verdicts:
        print(f"{name}: {'FAILED' if failed else 'passed'} in {seconds:.0f} s")
    print(f"\nIn all: {sum(seconds for *_, seconds in verdicts):.0f} s")
    sys.exit(any(failed for _, failed, _ in verdicts))


if __name__ == "__main__":
    main()
