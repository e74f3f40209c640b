"""Settings under `parallel`."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from covey.config.section import Section


class ParallelConfig(Section):
    processes: PositiveInt = 1
    """Ranks to start on each node, one for each GPU. Under `torchrun`, its own count holds instead."""
    nodes: PositiveInt = 1
    """Nodes that `covey submit` asks for. Under `torchrun`, its own count holds instead."""
    sharding: Literal["none", "zero2", "zero3"] = "none"
    """Both `zero` modes shard weights, gradients and optimiser state with FSDP2. `zero2` keeps the gathered weights
    from a forward pass to its backward pass; `zero3` frees each layer's and gathers them again."""
    shard_size: PositiveInt | None = None
    """Shard within sets of this many ranks, such as a node's, and replicate across them. Unset: over all ranks."""
    offload: list[Literal["weights", "optimizer", "reference"]] = []
    """What waits in host memory. `weights` needs sharding, and takes gradients and the optimiser with it."""
    optimizer_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of AdamW's moments. `bfloat16` halves them, and rounds stochastically so that small changes count."""

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.sharding == "none" and (self.shard_size or "weights" in self.offload):
            setting = "shard_size" if self.shard_size else "offloading weights"
            raise ValueError(f"{setting} needs sharding. Set parallel.sharding to zero2 or zero3")
        return self
