"""Turns a rank's exception into a message for the user."""

import re

from checkpoint.errors import ExpectedError
from tiletune.distributed.collectives import LostContact, is_lost_contact, rank_and_size, shareable
from tiletune.distributed.heartbeat import HEARTBEAT
from tiletune.errors import UserError

# Matches a line, since another rank's error arrives inside its traceback.
_OUT_OF_MEMORY = re.compile(r"^.*(out of memory|allocate memory|^MemoryError).*$", re.MULTILINE)


def out_of_memory_line(error: Exception) -> str | None:
    """The line of the error that reports running out of memory, if there is one."""
    found = _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}")
    return found[0] if found else None


def out_of_memory(line: str, remedy: str) -> UserError:
    return UserError(
        f"Out of memory in {HEARTBEAT.stage}: {line}\n{remedy} For training, "
        f"`tiletune plan --gpus {rank_and_size()[1]} --gpu-memory GIB`, with the same keys, finds "
        "settings that fit. The run resumes under any but new lora or model keys."
    )


def explained(error: Exception) -> Exception:
    """An ExpectedError if the machine or the input is at fault. A bug keeps its own type."""
    if isinstance(error, ExpectedError):
        return error
    rank, _ = rank_and_size()
    if found := out_of_memory_line(error):
        return out_of_memory(found, "Lower train.micro_batch_size, or raise mesh.tp.")
    if isinstance(error, OSError):
        return shareable(error)
    if is_lost_contact(error):
        return LostContact()
    error.add_note(f"Rank {rank} was in {HEARTBEAT.stage}.")
    return error


def append(error: Exception, remark: str) -> None:
    if not isinstance(error, ExpectedError):
        error.add_note(remark)
    elif len(error.args) == 1:
        error.args = (f"{error} {remark}",)
