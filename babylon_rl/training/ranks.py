"""One process's place among the ranks that train together.

Every rank holds the whole adapter, and their gradients are summed once a step. That is DDP. Under
FSDP the frozen layers, which are nearly all the weights, are sharded as well (see `sharding`). The
optimizer and the checkpoints are therefore the same for any number of ranks.
"""

from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor, distributed

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=1)


class Ranks:
    """Tells this process which rank it is, and exchanges values with the others."""

    def __init__(self, *, fsdp: bool = False) -> None:
        state = PartialState(cpu=not torch.cuda.is_available())
        self.count: int = state.num_processes
        self.index: int = state.process_index
        self.device: torch.device = (
            state.device if state.device.type != "cpu" else torch.device("cpu")
        )
        self.sharded = fsdp and self.count > 1

    @property
    def leads(self) -> bool:
        """Tell whether this is the first rank, which rolls out, saves and reports."""
        return self.index == 0

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks, in one exchange."""
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view_as(tensor))

    def from_leader(self, value: T) -> T:
        """Return the first rank's value, however long that rank takes to come up with it."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values, src=0, group=_control_group())
        return values[0]

    def gather(self, items: list[T]) -> list[T]:
        """Return every rank's items, in the order of the ranks."""
        parts = [items] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, items, group=_control_group())
        return [item for part in parts for item in part]

    def highest(self, number: int) -> int:
        """Return the highest of the ranks' numbers."""
        result = torch.tensor(number)
        if self.count > 1:
            distributed.all_reduce(result, distributed.ReduceOp.MAX, group=_control_group())
        return int(result)

    def any(self, flag: bool) -> bool:
        """Tell whether any rank's flag is set."""
        return bool(self.highest(int(flag)))


@cache
def _control_group() -> Any:
    """Return a group in which ranks wait on the CPU, while the first downloads or rolls out.

    Waiting in NCCL would keep the cards busy, and would end the job after ten minutes.
    """
    return distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
