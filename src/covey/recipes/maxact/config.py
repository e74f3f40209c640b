"""Settings under `maxact`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from covey import Config, Section, UserError
from covey.kit import Source

_INSTRUCTION = (
    "You help researchers see inside a language model. A direction from its residual stream is added to your own "
    "activations, at the mark that opens your reply. Reply with nothing but a snippet, of about 30 tokens at most, "
    "that excites the direction as strongly as you can."
)
_WHOLE_RUN = {"data": {"train", "prompt_key"}, "maxact": {"read_layer", "sink", "sae", "bank"}}


class BankConfig(Section):
    clusters: NonNegativeInt = 10_000
    """Cluster probes to train on. A small corpus gives fewer: one for every eight windows."""
    activations: NonNegativeInt = 0
    """Real activations to train on, at most."""
    features: NonNegativeInt = 0
    """Encoder columns of `maxact.sae` to train on, at most."""
    random: NonNegativeInt = 0
    """Isotropic directions to train on. They have no text, so only RL uses them."""
    held_out: PositiveInt = 64
    """Directions kept out of every stage: this many of each family, or the first of a given bank."""
    held_out_features: NonNegativeInt = 128
    """Features of `maxact.sae` kept out of every stage. They are evaluated even if `features` is zero."""
    windows: PositiveInt = 100_000
    """How many windows of the corpus are read, at most. Each cluster needs eight, and a twentieth are held out."""
    window_tokens: Annotated[int, Field(ge=2)] = 512
    """Documents are cut into windows of this length."""
    target_tokens: tuple[PositiveInt, PositiveInt] = (16, 64)
    """The shortest and the longest text that is paired with a direction."""
    negatives: Literal["cluster", "rest"] = "cluster"
    """A probe tells its cluster from one other cluster, or from all the rest."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        shortest, longest = self.target_tokens
        if shortest > min(longest, self.window_tokens):
            raise ValueError(f"target_tokens starts at {shortest}, which exceeds its own end or window_tokens")
        return self


class ActivationRewardConfig(Section):
    form: Literal["dot", "cosine"] = "dot"
    """A text's peak of ⟨x, v⟩, or of cos(x − μ, v) with μ the corpus mean."""
    scale: PositiveFloat | None = None
    """The peak's factor, in the penalties' units. Unset: 1 for `dot` and 1,000 for `cosine`."""
    fluency_floor: float | None = -4.5
    """The least mean log-probability a token under the base model. Null lets the scorer stop at the read layer."""
    distinct_floor: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The least share of a text's tokens that are distinct."""
    gate_penalty: NonNegativeFloat = 25.0
    """Subtracted, once, from a text below either floor."""
    free_tokens: NonNegativeInt = 64
    """Sampled tokens, with the stop token, that cost nothing."""
    token_penalty: NonNegativeFloat = 0.5
    """Subtracted for each further token."""


class DirectionEvalConfig(Section):
    score: Literal["cosine", "gap"] = "cosine"
    """What is reported as `score`: a text's peak cosine, or that less its peak with another text's direction."""
    temperature: PositiveFloat = 0.75
    """The temperature of the `eval.samples` texts of which the best is scored."""
    random: NonNegativeInt = 64
    """Isotropic directions to score as a control."""


class MaxactSettings(Section):
    read_layer: NonNegativeInt | None = None
    """Directions belong to the output of this decoder block, counted from 0. Unset: three quarters of the way up."""
    inject_layer: NonNegativeInt = 1
    """The direction is added to the output of this block."""
    strength: PositiveFloat = 1.0
    """The length of what is added, as a multiple of the residual's own."""
    instruction: Annotated[str, Field(min_length=1)] = _INSTRUCTION
    """The user's turn, the same for every direction."""
    marker: str = " ?"
    """The prompt's last token, after the assistant's prefix. It receives the direction."""
    sink: bool = False
    """Score texts after a BOS (or EOS) token. Otherwise a text's first token is the sink, and does not count."""
    max_target_tokens: PositiveInt = 192
    """SFT imitates at most this much of a bank's text."""
    sae: Source | None = None
    """A sparse autoencoder on the read layer: a folder in SAELens's layout, or its safetensors file."""
    vector: Source | None = None
    """For `covey generate`: a file of directions."""
    feature: NonNegativeInt | None = None
    """For `covey generate`: a feature of `sae`."""
    bank: BankConfig = BankConfig()
    reward: ActivationRewardConfig = ActivationRewardConfig()
    eval: DirectionEvalConfig = DirectionEvalConfig()

    def check_files(self) -> None:
        if self.sae is not None and not Path(self.sae).exists():
            raise UserError(f"maxact.sae: there is no {self.sae}. Give the folder that holds sae_weights.safetensors.")


class MaxactConfig(Config):
    maxact: MaxactSettings = MaxactSettings()

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for name, changes in self.stages.items():
            for section, keys in _WHOLE_RUN.items():
                own = (changes or {}).get(section)
                if isinstance(own, dict) and (fixed := sorted(own.keys() & keys)):
                    raise ValueError(f"stages.{name}.{section}.{fixed[0]}: a run has one bank. Set it at the top level")
        return self


def is_bank(source: str) -> bool:
    return (Path(source) / "vecs.f32").is_file()


def bank_folder(config: Config) -> Path:
    """Where a run keeps its directions."""
    return Path(config.output.dir) / "bank"
