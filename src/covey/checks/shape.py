"""The sizes of a model, from its config alone: it is built on the meta device, where weights take no memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from covey.config.model import ModelConfig
from covey.config.rewards import RewardConfig
from covey.config.schema import Config
from covey.evaluation.scores import scoring_entry
from covey.model import quantization
from covey.model.adapters import add_lora
from covey.model.origin import explaining, find_origin
from covey.model.probe import foresee_obstacle
from covey.model.recurrence import Mixers, is_forkable
from covey.model.sizes import attending_layers, cached_values
from covey.recipe.base import Footprint
from covey.rewards.registry import model_options


@dataclass(frozen=True)
class Shape:
    """All counts are of elements, not bytes."""

    weights: int
    trained: int
    layers: int
    layer_weights: int
    """In the decoder's largest layer."""
    other_weights: int
    """Outside the decoder's layers: embeddings, head, any vision tower and any further models."""
    width: int
    vocabulary: int
    layer_activations: int
    """What one layer keeps of one token for the backward pass."""
    cache: int
    """Keys and values of one token, over all layers."""
    state: int
    """Recurrent and convolution state of one row, over all layers, in float32."""
    adapted: bool
    fast: bool
    """Whether it takes the fast path, as far as that shows before it is loaded."""
    scored_heads: int
    """The heads, over all layers, for which the plain path keeps a score for every pair of positions."""
    reference_bytes: int | None = None
    """Whether the reference is a float32 copy of the trained weights."""
    quantized: int = 0
    """The frozen weights that are kept in 4 bits."""
    frozen: tuple["Shape", ...] = ()
    """Models beside the policy, such as a teacher. They are sharded as it is, and no sampler holds them."""
    reward_weights: int = 0
    """Of reward models, which every rank holds whole."""

    @property
    def frozen_weights(self) -> int:
        return sum(model.weights for model in self.frozen)

    def saved_bytes(self, itemsize: int) -> float:
        """By quantisation, against a compute type of this size."""
        return (itemsize - quantization.BYTES) * self.quantized


def load_model_config(settings: ModelConfig) -> Any:
    base = find_origin(settings).base
    with explaining(base.name):
        return transformers.AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=settings.trust_remote_code
        )


def measure_policy(
    settings: ModelConfig, footprint: Footprint, load: Callable[[ModelConfig], Any] = load_model_config
) -> Shape:
    """All of a recipe's models as one. Only the first is sharded layer by layer, and every token passes through all."""
    shape = replace(measure(settings, load(settings)), reference_bytes=footprint.reference_bytes)
    if not footprint.trains_model:
        shape = replace(shape, trained=0, adapted=True)
    for other in (measure(companion, load(companion)) for companion in footprint.companions):
        shape = replace(
            shape,
            weights=shape.weights + other.weights,
            trained=shape.trained + other.trained,
            quantized=shape.quantized + other.quantized,
            other_weights=shape.other_weights + other.weights,
            layer_activations=shape.layer_activations + other.layers * other.layer_activations // shape.layers,
            cache=shape.cache + other.cache,
            adapted=shape.adapted and other.adapted,
        )
    return replace(shape, frozen=tuple(measure(model, load(model)) for model in footprint.frozen))


def measure_stage(config: Config, footprint: Footprint) -> Shape:
    """The recipe's models, and the stage's reward models. Training and evaluation share one copy of each."""
    entries = config.training_rewards() if config.train.method == "rl" else []
    if config.data.eval:
        entries += [scoring_entry(own) for own in config.by_source("eval").values()]
    models = {(entry.name, model_options(entry).revision): entry for entry in entries if entry.is_model}
    return replace(measure_policy(config.model, footprint), reward_weights=sum(map(_classifier_size, models.values())))


def _classifier_size(entry: RewardConfig) -> int:
    name, options = str(entry.name), model_options(entry)
    trust = options.trust_remote_code
    with explaining(name, "rewards"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, revision=options.revision, trust_remote_code=trust)
        return _size(transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust))


def measure(settings: ModelConfig, model_config: Any) -> Shape:
    text = model_config.get_text_config()
    sees = type(model_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with explaining(settings.name), torch.device("meta"):
        model = auto.from_config(model_config, trust_remote_code=settings.trust_remote_code)
        # A tower is not always given media, but the plain path is the larger estimate.
        compatible = model.is_backend_compatible() or is_forkable(text)
        fast = settings.path != "plain" and compatible and not foresee_obstacle(model, sees)
        capped = getattr(text, "attn_logit_softcapping", None)
        eager = settings.attention == "eager" if settings.attention else bool(capped or not model._supports_sdpa)
        quantized = quantization.quantized_layers(model).values() if settings.quantization else ()
        model = _with_adapters(model, settings)
    count = getattr(text, "num_hidden_layers", 1)
    stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count]
    stack = max(stacks, key=_size, default=torch.nn.ModuleList())
    layers = [_size(layer) for layer in stack]
    heads = getattr(text, "num_attention_heads", 1)
    return Shape(
        weights=_size(model),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        layers=count,
        layer_weights=max(layers, default=0),
        other_weights=_size(model) - sum(layers),
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        layer_activations=14 * text.hidden_size + 4 * _inner_width(text),
        cache=cached_values(text),
        state=Mixers(stack, text).state_values,
        adapted=hasattr(model, "peft_config"),
        fast=fast,
        scored_heads=heads * len(attending_layers(text)) * eager,
        quantized=sum(layer.weight.numel() for layer in quantized),
    )


def _with_adapters(model: Any, settings: ModelConfig) -> Any:
    if find_origin(settings).adapter is None:
        return add_lora(model, settings.lora) if settings.lora else model
    import peft

    stored = peft.PeftConfig.from_pretrained(settings.name, revision=settings.revision)
    stored.inference_mode = False
    return peft.get_peft_model(model, stored)


def _inner_width(text: Any) -> int:
    """Of the feed-forward block. In a mixture, of the experts that one token passes through."""
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    active = sum(
        getattr(text, name, None) or 0 for name in ("num_experts_per_tok", "moe_topk", "moe_num_shared_experts")
    )
    return inner * max(1, active) if isinstance(inner, int) else 4 * int(text.hidden_size)


def _size(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
