"""Everything that needs a GPU, in one command from the checkout: python scripts/check_gpus.py

Compares attention and bf16 with their references, then trains, saves, resumes, offloads, runs NF4
and evaluates over NCCL, and runs a short benchmark. With one GPU, two ranks share it. It needs no
network. Further arguments go to the benchmark, such as --scale 2 for a larger model.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

# pytest shows the causes only as it ends, and ranks that hang cost minutes for each case.
_PYTEST = ["pytest", "-q", "--tb=short", "--maxfail=2"]
_SMALL_MODEL = ["--scale", "4", "--mixes", "mixed", "--skip-growth"]
_CHECKS = {
    "attention kernels": [*_PYTEST, "tests/smoke/test_attention_kernels.py"],
    "bf16 beside transformers": [*_PYTEST, "tests/smoke/test_bf16_parity.py"],
    "whole runs": [*_PYTEST, "tests/smoke/test_whole_runs.py"],
    "curves, NF4 and eval beside the CPU": [*_PYTEST, "tests/smoke/test_beside_the_cpu.py"],
    "background saves": [*_PYTEST, "tests/checkpoint/test_resumable.py", "-k", "cuda"],
    "benchmark": ["benchmarks.throughput", *_SMALL_MODEL, *sys.argv[1:]],
}


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} can use no GPU here. See `nvidia-smi`.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, {gpus}")
    verdicts, environment = [], {**os.environ, "TILETUNE_TEST_GPUS": "1"}
    for name, command in _CHECKS.items():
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
