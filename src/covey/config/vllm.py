"""Settings under `vllm`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from covey.config.section import Section


class VllmConfig(Section):
    enabled: bool = False
    """Sample with vLLM, on the devices that train. Install it separately."""
    tensor_parallel: PositiveInt = 1
    """Ranks that share one engine. It must divide the number of ranks."""
    memory_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of each GPU's memory for the engine's weights and cache."""
    sleep: bool = True
    """Free the engine's GPU memory while the policy trains."""
    eager: bool = False
    """Skip vLLM's compilation and CUDA graphs: a quicker start and slower decoding."""
