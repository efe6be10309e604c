"""Work shared between ranks, where a failure leaves nobody waiting."""

import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

from checkpoint.agreement import from_every_rank, rank_and_size
from tiletune.errors import EXPECTED_ERRORS, UserError

Result = TypeVar("Result")


def on_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Each rank's result. If one rank fails, all raise its error."""
    if rank_and_size()[1] == 1:
        return [work()]
    return results_of(from_every_rank(attempt(work)))


def attempt(work: Callable[[], Result]) -> Result | Exception:
    try:
        return work()
    except EXPECTED_ERRORS as error:
        return UserError(str(error))
    except Exception:
        return RuntimeError(f"Reading the data failed:\n{traceback.format_exc()}")


def results_of(outcomes: Sequence[Result | Exception]) -> list[Result]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results.append(outcome)
    return results
