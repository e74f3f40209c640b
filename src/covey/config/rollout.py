"""Settings under `rollout`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from covey.config.section import Section
from covey.rollouts import Prompt


class RolloutConfig(Section):
    group_size: PositiveInt = 8
    """Rollouts for each prompt."""
    max_new_tokens: PositiveInt = 4096
    """A response is cut off at this length, or where the model's context ends."""
    min_new_tokens: NonNegativeInt = 0
    """Stop tokens are masked until a response is this long."""
    temperature: NonNegativeFloat = 1.0
    """Applies alike in sampler, trainer and reference. Zero is greedy, which RL cannot use."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample among this many likeliest tokens. Zero means all."""
    replay_truncation: bool = False
    """Train on the distribution that top-p and top-k left, by replaying the recorded candidates."""
    sync_every: PositiveInt = 1
    """The sampler takes up new weights every this many steps."""
    max_rows: PositiveInt | None = None
    """The most responses decoded at once on each rank. Unset: 512 on a GPU, 128 on CPU."""
    cache_tokens: PositiveInt | None = None
    """Tokens whose keys and values the sampler keeps at once on each rank. Sized from free memory if unset."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop when sampler and trainer differ by more, in mean nats a token. Unset: 0.01 in float32, 0.15 in bfloat16."""

    def limit(self, prompt: Prompt) -> int:
        """The most tokens in one turn of a response to `prompt`."""
        return prompt.max_new_tokens or self.max_new_tokens

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")
        return self
