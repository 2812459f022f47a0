"""One process's place among those that train together.

Every rank holds the whole adapter, and their gradients are summed once a step. That is DDP. Under
FSDP the frozen layers, which are nearly all the weights, are sharded as well. The optimizer and the
checkpoints are therefore the same for any number of ranks.
"""

from typing import Any, TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.models.prefix_tree.decoder import can_pack, tree_layers

T = TypeVar("T")


class Ranks:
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
        return self.index == 0

    def place(self, model: PreTrainedModel) -> None:
        """Move the model to this rank's device. A sharded one goes a layer at a time."""
        if self.sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

            mesh = init_device_mesh(self.device.type, (self.count,))
            for layer in tree_layers(model):
                adapter = {weight for weight in layer.parameters() if weight.requires_grad}
                fully_shard(layer, mesh=mesh, ignored_params=adapter, reshard_after_forward=True)
                if can_pack(model.config):
                    register_fsdp_forward_method(layer, "tree_forward")
        if not getattr(model, "is_quantized", False):  # That was put in place as it loaded.
            cast(Any, model).to(self.device)

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks, in one exchange."""
        if self.count > 1:
            torch.distributed.all_reduce(flat := torch.cat([one.flatten() for one in tensors]))
            for one, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                one.copy_(part.view_as(one))

    def from_leader(self, value: T) -> T:
        return cast(T, broadcast_object_list([value])[0]) if self.count > 1 else value

    def any(self, flag: bool) -> bool:
        self.all_reduce([count := torch.tensor([float(flag)], device=self.device)])
        return bool(count)
