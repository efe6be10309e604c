"""Who attends to whom among packed tokens, stated as dense problems that need no mask."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Repeating keys beats weighting them, which widens every head, until they grow by this factor.
_MAX_KEY_GROWTH = 1.15
# Problems share a kernel call while the shortest has this fraction of the longest one's queries.
_MIN_FILL = 0.8
# Padding this few queries costs less than another kernel call.
_FREE_PADDING = 16


@dataclass(frozen=True)
class Problem:
    """Some keys, and sets of queries that each see the first so many of them."""

    keys: Tensor  # [keys] rows
    readers: tuple[tuple[Tensor, int], ...]  # (query rows, keys seen)
    copies: Tensor | None = None  # [keys] how many identical tokens each key stands for


@dataclass(frozen=True)
class Call:
    """Problems of one shape, stacked."""

    problems: int
    keys: int
    query_counts: tuple[int, ...]  # of each reader
    keys_seen: tuple[int, ...]  # by each reader
    log_copies: Tensor | None  # [problems, keys]


@dataclass(frozen=True)
class AttentionPlan:
    calls: tuple[Call, ...]
    causal: bool
    key_rows: Tensor | None  # every call's keys in turn; None if the rows are in that order
    query_rows: Tensor | None  # every problem's queries in turn, reader by reader
    result_rows: Tensor | None  # for each query row, its place among the calls' outputs


def plan_attention(
    problems: Iterable[Problem], queries: int, keys: int, *, causal: bool = False
) -> AttentionPlan:
    """A query row that no problem lists gets an arbitrary finite result."""
    calls, key_rows, query_rows = [], [], []
    result_rows = torch.zeros(queries, dtype=torch.long)
    offset = 0
    for stack in _stacks(map(_repeat_few_copies, problems), causal):
        stacked_keys = _padded([problem.keys for problem in stack])
        key_rows.append(stacked_keys.flatten())
        by_reader = zip(*(problem.readers for problem in stack), strict=True)
        stacked = [_padded([rows for rows, _ in same_reader]) for same_reader in by_reader]
        query_rows.append(torch.cat(stacked, dim=1).flatten())
        counts = tuple(rows.shape[1] for rows in stacked)
        for problem in stack:
            for (rows, _), count in zip(problem.readers, counts, strict=True):
                result_rows[rows] = torch.arange(offset, offset + len(rows))
                offset += count
        keys_seen = tuple(seen for _, seen in stack[0].readers)
        copies = [problem.copies for problem in stack if problem.copies is not None]
        log_copies = torch.stack(copies).float().log() if copies else None
        calls.append(Call(len(stack), stacked_keys.shape[1], counts, keys_seen, log_copies))
    return AttentionPlan(
        tuple(calls),
        causal,
        _unless_in_order(torch.cat(key_rows), keys),
        _unless_in_order(torch.cat(query_rows), queries),
        _unless_in_order(result_rows, offset),
    )


def _repeat_few_copies(problem: Problem) -> Problem:
    copies = problem.copies
    if copies is None or int(copies.sum()) > _MAX_KEY_GROWTH * len(copies):
        return problem
    readers = tuple((rows, int(copies[:seen].sum())) for rows, seen in problem.readers)
    return Problem(problem.keys.repeat_interleave(copies), readers)


def _stacks(problems: Iterable[Problem], causal: bool) -> Iterable[list[Problem]]:
    """Group problems that can share a call, longest first. Causality hides padded keys."""
    alike: dict[object, list[Problem]] = defaultdict(list)
    for problem in problems:
        seen = tuple(seen for _, seen in problem.readers)
        alike[None if causal else (len(problem.keys), seen, problem.copies is None)].append(problem)
    for group in alike.values():
        stack: list[Problem] = []
        for problem in sorted(group, key=_query_count, reverse=True):
            longest = _query_count(stack[0] if stack else problem)
            if _query_count(problem) < min(_MIN_FILL * longest, longest - _FREE_PADDING):
                yield stack
                stack = []
            stack.append(problem)
        yield stack


def _query_count(problem: Problem) -> int:
    return len(problem.readers[0][0])


def _padded(rows: Sequence[Tensor]) -> Tensor:
    """Stack, padding with each problem's own last row so that samples never mix."""
    longest = max(map(len, rows))
    return torch.stack([torch.cat([row, row[-1:].expand(longest - len(row))]) for row in rows])


def _unless_in_order(rows: Tensor, count: int) -> Tensor | None:
    return None if torch.equal(rows, torch.arange(count)) else rows
