"""FSDP2, and the unsharded copy of a sharded policy on which the sampler runs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from covey.model.network import Network
from covey.policy import Policy
from covey.training.world import World


class Replica:
    """The policy's modules again, holding no weights until `filled`. Decoding on it needs no collectives."""

    def __init__(self, policy: Policy) -> None:
        self._source = policy
        empty = {id(weight): nn.Parameter(weight.new_empty(0), weight.requires_grad) for weight in policy.parameters()}
        self.policy = copy.deepcopy(policy, {**empty, id(policy.tokenizer): policy.tokenizer})

    @contextmanager
    def filled(self, dtype: torch.dtype | None) -> Iterator[Policy]:
        """Gathers the current weights, in `dtype` or else as they are stored, and frees them again."""
        own = dict(self.policy.named_parameters())
        try:
            for name, weight in self._source.named_parameters():
                shard = weight.detach().to(dtype) if dtype and weight.is_floating_point() else weight.detach()
                own[name].data = shard.full_tensor() if isinstance(shard, DTensor) else shard
            yield self.policy
        finally:
            for weight in own.values():
                weight.data = weight.new_empty(0)


def shard(policy: Policy, world: World, dtype: torch.dtype) -> Replica:
    """Shards each decoder layer, then the rest as one unit, so embeddings and head are whole for all of `forward`."""
    replica = Replica(policy)
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers = [layer for module in policy.modules() if isinstance(module, Network) for layer in module.layers]
    for module in [*layers, policy]:
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    register_fsdp_forward_method(policy, "call")
    return replica
