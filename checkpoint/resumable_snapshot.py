"""This rank's share of a checkpoint, held still while training goes on."""

from collections.abc import Collection, Mapping

import torch

from checkpoint.agreement import Group, all_or_none, from_every_rank, rank_and_size
from checkpoint.formats.dcp_writer import Piece, assign_writers, piece_of
from checkpoint.shards import local_part


class Snapshot:
    """`changing` holds copies in reused host buffers, and `frozen` the live tensors themselves."""

    def __init__(self, group: Group) -> None:
        self.changing: dict[Piece, torch.Tensor] = {}
        self.frozen: dict[Piece, torch.Tensor] = {}
        self._group = group
        self._held: list[Piece] = []
        self._mine: list[Piece] = []

    def take(self, tensors: Mapping[str, torch.Tensor], frozen: Collection[str]) -> None:
        """Collective. The tensors not named in `frozen` may change once this returns."""
        frozen = set(frozen)
        with all_or_none(self._group):
            parts = {name: local_part(tensor) for name, tensor in tensors.items()}
            held = [piece_of(name, tensors[name], part) for name, part in parts.items()]
        if any(from_every_rank(held != self._held, self._group)):
            # Shared out apart, because most saves write only the part that changes.
            self._mine = self._share([piece for piece in held if piece.name not in frozen])
            self._mine += self._share([piece for piece in held if piece.name in frozen])
            self._held = held
        with all_or_none(self._group):
            self._copy(parts, frozen)

    def _share(self, held: list[Piece]) -> list[Piece]:
        rank, ranks = rank_and_size(self._group)
        writers = assign_writers(from_every_rank(held, self._group), [0] * ranks)
        return [piece for piece in held if writers[piece] == rank]

    def _copy(self, parts: Mapping[str, torch.Tensor], frozen: set[str]) -> None:
        buffers, self.changing, self.frozen = self.changing, {}, {}
        for piece in self._mine:
            part = parts[piece.name]
            if piece.name in frozen:
                self.frozen[piece] = part
                continue
            if piece not in buffers:
                buffers[piece] = torch.empty(
                    part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda
                )
            self.changing[piece] = buffers[piece].copy_(part, non_blocking=part.is_cuda)
        for device in {part.device for part in parts.values() if part.is_cuda}:
            torch.cuda.synchronize(device)
