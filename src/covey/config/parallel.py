"""Settings under `parallel`."""

from typing import Literal

from covey.config.section import Section


class ParallelConfig(Section):
    sharding: Literal["none", "zero3"] = "none"
    """`none` keeps a whole model on each rank; `zero3` shards weights, gradients and optimiser state with FSDP2."""
