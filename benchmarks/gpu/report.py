"""Each result as it arrives, and then the table."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence

from benchmarks.gpu.runs import Result
from benchmarks.gpu.workloads import Case

OURS = "tiletune"
PEERS = ("transformers", "Unsloth")
_TRAINERS = (OURS, *PEERS)
_LOSS_TOLERANCE = 0.05  # the peers quantize other layers, and bf16 rounds


class Report:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._results: dict[Case, dict[str, Result]] = {case: {} for case in cases}
        self._notes: list[str] = []

    def add(self, case: Case, trainer: str, result: Result) -> None:
        self._results[case][trainer] = result
        setting = f" ({result.setting})" if result.setting else ""
        spread = f"{min(result.step_seconds):.3g} to {max(result.step_seconds):.3g} s"
        print(
            f"{case.title}: {trainer}{setting}: {_rate(result)} samples/s, "
            f"steps of {spread}, {_gib(result)} GiB, "
            f"first step after {_startup(result)} s, first loss {result.first_loss:.5f}",
            flush=True,
        )

    def has(self, case: Case, trainer: str) -> bool:
        return trainer in self._results[case]

    def note(self, message: str) -> None:
        """Its first line is repeated under the table."""
        first_line = message.partition("\n")[0]
        if first_line not in self._notes:
            self._notes.append(first_line)
            print(message, file=sys.stderr, flush=True)

    def markdown(self, flops: Mapping[Case, float], peak_tflops: float | None) -> str:
        """`flops` are per sample."""
        header = ["Workload", *(f"{trainer}, samples/s" for trainer in _TRAINERS)]
        header += ["Ratio", "MFU", "Peak GiB", "Seconds to first step"]
        rows = [header, ["---"] * len(header)]
        for case, results in self._results.items():
            mfu_per_rate = flops[case] / (peak_tflops * 1e12) if peak_tflops else None
            rows.append([case.title, *_cells(results, mfu_per_rate)])
        notes = [
            "The ratio is tiletune's samples/s over the faster peer's. "
            f"The last three columns are {' / '.join(_TRAINERS)}."
        ]
        if peak_tflops:
            notes.append(
                "MFU counts twice the forward pass's matmuls for every trainer, with no "
                f"recomputation or text padding, over a peak of {peak_tflops:g} TFLOP/s."
            )
        if any(case.free_gib for case in self._results):
            notes.append(
                "A limit on free GPU memory binds tiletune alone. Beside it, the peers use "
                "activation checkpointing and have the whole device."
            )
        notes += [*self._notes, *self._loss_warnings()]
        table = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([*table, "", *(f"- {note}" for note in notes)])

    def _loss_warnings(self) -> list[str]:
        """A ratio means nothing unless both sides did the same work."""
        return [
            f"{case.title}: the first loss of {trainer} is {result.first_loss:.3f}, "
            f"and tiletune's is {ours.first_loss:.3f}. They should agree."
            for case, results in self._results.items()
            if (ours := results.get(OURS))
            for trainer, result in results.items()
            if not math.isclose(result.first_loss, ours.first_loss, rel_tol=_LOSS_TOLERANCE)
        ]


def _cells(results: Mapping[str, Result], mfu_per_rate: float | None) -> list[str]:
    def each(figure: Callable[[Result], str]) -> list[str]:
        return [figure(results[name]) if name in results else "-" for name in _TRAINERS]

    ratio = mfu = "-"
    peer_rates = [results[name].samples_per_second for name in PEERS if name in results]
    if OURS in results and peer_rates:
        ratio = f"{results[OURS].samples_per_second / max(peer_rates):.2f}x"
    if mfu_per_rate:
        mfu = " / ".join(each(lambda result: f"{result.samples_per_second * mfu_per_rate:.1%}"))
    return [*each(_rate), ratio, mfu, " / ".join(each(_gib)), " / ".join(each(_startup))]


def _rate(result: Result) -> str:
    rate = result.samples_per_second
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _gib(result: Result) -> str:
    return f"{result.peak_memory_bytes / 2**30:.1f}"


def _startup(result: Result) -> str:
    return f"{result.seconds_to_first_step:.0f}"
