"""Adds a LoRA adapter to a model, continues a stored one, or merges one in."""

import copy
import json
import re
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.config.model import LoraConfig
from covey.errors import UserError
from covey.model.experts import fused_experts
from covey.model.origin import ADAPTER_CONFIG, ADAPTER_FILES, Repository, explaining
from covey.model.tower import has_tower

_LAYERS = nn.Linear | nn.Embedding | Conv1D
_EXPERTS_LAYERS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3"}
"""What checkpoints call the projections that Transformers fuses."""


def add_lora(model: Any, lora: LoraConfig, **options: Any) -> Any:
    """`options` go to PEFT's own `LoraConfig`."""
    import peft

    modules, layers = _text_parts(model)
    choices = f"This model has: {', '.join(sorted({name.rpartition('.')[2] for name in layers}))}."
    if lora.targets is None:
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
        if not usual:
            raise UserError(f"model.lora.targets: PEFT has no default for this model, so name the layers. {choices}")
        present = [target for target in usual if _layer_names(model, layers, [target])]
        return add_lora(model, lora.model_copy(update={"targets": present or list(usual)}), **options)
    experts, targets = fused_experts(model), lora.targets
    if experts and not lora.experts:
        choices += " Its routed experts are adapted by model.lora.experts=true."
    # From a short name such as down_proj, PEFT would adapt the experts and routers of some families and not of others.
    spelt_out = lora.experts is not None and (bool(experts) or any(map(_is_mamba, model.modules())))
    if spelt_out:
        targets = _layer_names(model, layers, lora.targets)
        stacks = [f"{at}.{n}" for at, part in experts.items() for n, w in part.named_parameters() if w.dim() == 3]
        options = {"target_parameters": stacks if lora.experts and stacks else None, **options}
        if not targets and not options["target_parameters"]:
            raise UserError(f"model.lora.targets: {lora.targets} matches no layer. {choices}")
    elif has_tower(model) and (isinstance(lora.targets, list) or lora.targets == "all-linear"):
        # Only a regular expression reaches into a vision tower: plain names, such as q_proj, are found there too.
        options = {"exclude_modules": f"(?!{'|'.join(re.escape(name) for name, _ in modules)}).*", **options}
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        use_rslora=lora.rank_stabilised,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **options,
    )
    try:
        adapted = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(f"model.lora.targets: {error} {choices}") from None
    for target in lora.targets if isinstance(lora.targets, list) else []:
        renamed = not spelt_out and settings.target_parameters and target not in settings.target_modules
        fused = renamed or (target in _EXPERTS_LAYERS and adapts_experts(adapted))
        if not fused and not any(f".{name}".endswith(f".{target}") for name in adapted.targeted_module_names):
            raise UserError(f"model.lora.targets: {target} matches no layer. {choices}")
    return _keeping_names(adapted)


def linear_layers(model: Any) -> list[str]:
    """The full names of those that `all-linear` means."""
    return _layer_names(model, _text_parts(model)[1], "all-linear")


def _text_parts(model: Any) -> tuple[list[tuple[str, nn.Module]], dict[str, nn.Module]]:
    """The modules that hold all but a vision tower, and the layers in them that can have an adapter."""
    text = [model.get_decoder(), model.get_output_embeddings()] if has_tower(model) else [model]
    modules = [(name, module) for name, module in model.named_modules() if module in text]
    return modules, {n: m for at, part in modules for n, m in part.named_modules(prefix=at) if isinstance(m, _LAYERS)}


def _layer_names(model: Any, text: dict[str, nn.Module], targets: list[str] | str) -> list[str]:
    """The full names of the layers that `targets` means. `text` has those outside any vision tower."""
    if isinstance(targets, list):
        return [name for name in text if f".{name}".endswith(tuple(f".{target}" for target in targets))]
    if targets != "all-linear":
        return [name for name, m in model.named_modules() if isinstance(m, _LAYERS) and re.fullmatch(targets, name)]
    blocks = [name.rpartition(".")[0] for name in fused_experts(model)]
    routers = [f"{block}.{router}." for block in blocks for router in ("gate", "router")]
    # Mamba reads the weights of these projections, always or in its fused kernel, and so would pass an adapter by.
    mixers = [name for name, module in model.named_modules() if _is_mamba(module)]
    bypassed = [f"{mixer}.{layer}." for mixer in mixers for layer in ("out_proj", "x_proj", "dt_proj")]
    linear = [n for n, m in text.items() if not isinstance(m, nn.Embedding) and m is not model.get_output_embeddings()]
    return [name for name in linear if not f"{name}.".startswith((*routers, *bypassed))]


def _is_mamba(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def _keeping_names(adapted: Any) -> Any:
    """PEFT shortens a long list of layers to names such as down_proj, which it reads back as meaning experts too."""
    if fused_experts(adapted):
        adapted.active_peft_config.target_modules = set(adapted.targeted_module_names)
    return adapted


def adapts_experts(adapted: Any) -> bool:
    return any(name.endswith(".base_layer") for name in fused_experts(adapted))


def read_adapter(adapter: Repository) -> dict[str, Tensor]:
    with explaining(adapter.name):
        file = next(filter(None, map(adapter.file, ADAPTER_FILES)), None)
        if file is None:
            raise UserError(f"model.name: {adapter.name} lacks {ADAPTER_FILES[0]}. Copy the adapter again.")
        return load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)


def continue_adapter(model: Any, adapter: Repository, lora: LoraConfig | None, trained: bool) -> Any:
    """`model` under a stored adapter. If `lora` is given, it must describe that adapter."""
    import peft

    stored = read_adapter(adapter)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = "|".join(re.escape(name) for name, module in model.named_modules() if module in ends)
    copies = [name for name in stored if re.search(rf"\.({tables})(\.token_adapter)?(\.base_layer)?\.weight$", name)]
    rows = max([*(len(stored[name]) for name in copies), _last_trained_token(adapter) + 1])
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    try:
        adapted = peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision, is_trainable=trained)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"model.base: {adapter.name} does not fit {model.name_or_path}: {cause}") from None
    # PEFT only warns of an adapter whose layers have other names, and then trains a new one.
    own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if _acts(stored) and not _acts(own):
        raise UserError(f"model.base: none of the layers in {adapter.name} is in {model.name_or_path}. Name its base.")
    if lora:
        _require_same(adapted, lora, adapter.name)
    adapted.carries_embeddings = any(name not in own for name in copies)
    return _keeping_names(adapted)


def _acts(weights: dict[str, Tensor]) -> bool:
    return any("lora_B" in name and bool(weight.any()) for name, weight in weights.items())


def _last_trained_token(adapter: Repository) -> int:
    file = adapter.file(ADAPTER_CONFIG)
    indices = (json.loads(file.read_bytes()).get("trainable_token_indices") if file else None) or []
    return max((max(ids) for ids in indices.values()) if isinstance(indices, dict) else indices, default=0)


def _require_same(adapted: Any, lora: LoraConfig, name: str) -> None:
    settings, stock = adapted.active_peft_config, adapted.get_base_model()
    with torch.device("meta"):
        asked = add_lora(type(stock)(copy.deepcopy(stock.config)), lora)
    same_layers = set(asked.targeted_module_names) == set(adapted.targeted_module_names)
    targets = getattr(settings, "target_modules", None)
    has = {
        "rank": getattr(settings, "r", None),
        "alpha": getattr(settings, "lora_alpha", None),
        "rank_stabilised": getattr(settings, "use_rslora", None),
        "experts": lora.experts if adapts_experts(asked) == adapts_experts(adapted) else adapts_experts(adapted),
        "targets": lora.targets if same_layers else sorted(targets) if isinstance(targets, set) else targets,
    }
    for key, value in has.items():
        if value != getattr(lora, key):
            raise UserError(
                f"model.lora.{key}: it is {getattr(lora, key)}, but the adapter in {name} has {value}. To continue "
                "that adapter, set model.lora=null. To train a new one on top, merge it first with `covey export`."
            )


def merge(model: Any) -> Any:
    """The plain Transformers model that computes what `model` does, which is used up."""
    if not hasattr(model, "peft_config"):
        return model
    from peft.tuners.lora import LoraLayer

    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    inputs, outputs = (table.get_base_layer() if isinstance(table, LoraLayer) else table for table in tables)
    # An adapter on one end of a tied matrix would otherwise be merged into both.
    if any(isinstance(table, LoraLayer) for table in tables) and outputs.weight is inputs.weight:
        outputs.weight = nn.Parameter(outputs.weight.detach().clone(), requires_grad=False)
    merged = model.merge_and_unload()
    if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged
