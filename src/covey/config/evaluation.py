"""Settings under `eval`."""

from pydantic import NonNegativeFloat, PositiveInt

from covey.config.rewards import RewardConfig
from covey.config.section import Section


class EvalConfig(Section):
    every: PositiveInt | None = None
    """Also evaluate every this many steps, beside the start and each stage's end."""
    limit: PositiveInt | None = None
    """Use only the first rows of `data.eval`."""
    reward: RewardConfig | None = None
    """What gives the score. Unset: the first of `rewards`."""
    temperature: NonNegativeFloat = 0.0
    """Of the responses that give the score. Zero is greedy."""
    samples: PositiveInt = 1
    """Above 1, responses for pass@k and majority vote. Beside a greedy score they use `rollout.temperature`."""
    max_new_tokens: PositiveInt | None = None
    """Unset: as in `rollout`."""
