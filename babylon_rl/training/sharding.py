"""Shards a model's frozen layers over the ranks with FSDP, and keeps the ranks' passes in step."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from babylon_rl.models.prefix_tree.decoder import can_pack, tree_decoder, tree_layers
from babylon_rl.training.logprobs import Pass
from babylon_rl.training.ranks import Ranks

_FINISHED = 0


def model_without_weights(config: PreTrainedConfig) -> PreTrainedModel:
    """Build a model whose weights take no memory until `shard` sends them."""
    warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # A parent adapter's.
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    return model


def shard(model: PreTrainedModel, ranks: Ranks) -> None:
    """Send the first rank's weights to the others a layer at a time, each keeping only its shard.

    The first rank frees each layer once it is sent, so the host holds about one copy throughout.
    The layers hang from one FSDP root, so that they share its streams and buffers, and each
    layer's gather overlaps the arithmetic of the one before it.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    warnings.filterwarnings("ignore", ".*returned a view tensor")  # None is changed in place.
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    decoder, layers = tree_decoder(model), tree_layers(model)
    is_tied = ranks.from_leader(
        model.get_input_embeddings().weight is model.get_output_embeddings().weight
    )
    in_layers = {id(tensor) for tensor in decoder.layers.state_dict(keep_vars=True).values()}
    outside = [
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) not in in_layers
    ]
    _broadcast(model, outside, ranks)
    if is_tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    for layer in layers:
        _broadcast(layer, list(layer.state_dict()), ranks)
        adapter = {weight for weight in layer.parameters() if weight.requires_grad}
        fully_shard(layer, mesh=mesh, ignored_params=adapter, reshard_after_forward=True)
    fully_shard(decoder, mesh=mesh, ignored_params=set(decoder.parameters()))
    if can_pack(model.config):
        for module in (decoder, *layers):
            register_fsdp_forward_method(module, "tree_forward")

    for layer, following in pairwise(layers):
        layer.set_modules_to_forward_prefetch([following])


class Lockstep:
    """Lets sharded ranks take different passes, as their samples and shared prefixes require.

    A pass gathers each layer in turn from all the ranks. So before each pass they agree on its
    direction, and a rank with no such pass to take only lends its shards. Unsharded ranks need none
    of this, and for them it does nothing.
    """

    def __init__(self, model: PreTrainedModel, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        if ranks.sharded:  # Not in `shard`, since lower layers may be frozen after that.
            _prefetch_backwards(tree_layers(model))

    def wait_for(self, wanted: Pass) -> None:
        """Lend this rank's shards to the others until the next pass is of the wanted kind."""
        self._lend_until(wanted)

    def finish(self) -> None:
        """Lend this rank's shards to the others until all have finished their passes."""
        self._lend_until(_FINISHED)

    def _lend_until(self, wanted: int) -> None:
        if not self._ranks.sharded:
            return
        layers = tree_layers(self._model)
        while (agreed := self._ranks.highest(wanted)) != wanted:
            for layer in layers if agreed == Pass.FORWARD else _in_backward_order(layers):
                layer.unshard()
                layer.reshard()


def _prefetch_backwards(layers: Sequence[Any]) -> None:
    """Have each layer of a backward pass gather the next, in the order that idle ranks follow."""
    backwards = _in_backward_order(layers)
    # The last names itself. Given none, FSDP would guess at a layer of an earlier pass.
    for layer, following in pairwise([*backwards, backwards[-1]]):
        layer.set_modules_to_backward_prefetch([following])


def _in_backward_order(layers: Sequence[Any]) -> list[Any]:
    """Return the layers that a backward pass visits. It ends at the first with an adapter."""
    is_adapted = [any(weight.requires_grad for weight in layer.parameters()) for layer in layers]
    return list(reversed(layers[is_adapted.index(True) :]))


def _broadcast(module: nn.Module, names: Sequence[str], ranks: Ranks) -> None:
    """Put the first rank's values of these weights on every rank's device."""
    held = module.state_dict()
    dtypes = ranks.from_leader([held[name].dtype for name in names])
    received: dict[str, Tensor] = {}
    for name, dtype in zip(names, dtypes, strict=True):
        received[name] = torch.empty(held[name].shape, dtype=dtype, device=ranks.device)
        if ranks.leads:
            received[name].copy_(held[name])
        torch.distributed.broadcast(received[name], src=0)
    module.load_state_dict(received, strict=False, assign=True)
