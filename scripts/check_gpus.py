"""Everything that needs a GPU, in one command from the checkout: python scripts/check_gpus.py

Runs the smoke tests on NCCL, the bf16 parity checks and the benchmark, then prints a report.
Further arguments go to the benchmark, such as --scale 1 for the 11B's size.
"""

import subprocess
import sys
from pathlib import Path

import torch


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    gpus = torch.cuda.device_count()
    backend = "NCCL" if gpus >= 2 else "gloo, for want of 2 GPUs"
    device = "the GPU" if gpus else "the CPU, for want of a GPU"
    checks = {
        f"smoke tests on {backend}": ["pytest", "-q", "tests/smoke/test_two_ranks.py"],
        f"bf16 parity on {device}": ["pytest", "-q", "tests/smoke/test_bf16_parity.py"],
        f"flash attention on {device}": ["pytest", "-q", "tests/model/test_attention.py"],
        f"benchmark on {device}": ["benchmarks.throughput", *sys.argv[1:]],
    }
    report = [f"torch {torch.__version__}, CUDA {torch.version.cuda}"]
    report.append(f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "No GPU was found.")
    failed = False
    for name, command in checks.items():
        print(f"Running: {name}", file=sys.stderr, flush=True)
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            text=True,
        )
        failed |= done.returncode != 0
        report.append(f"\n## {name}: {'FAILED' if done.returncode else 'passed'}\n\n{done.stdout}")
    print("\n".join(report))
    sys.exit(failed or not gpus)


if __name__ == "__main__":
    main()
