"""QLoRA (Dettmers et al., 2023): the decoder's frozen linear layers in bitsandbytes' 4-bit NormalFloat."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from covey.errors import UserError, require_extra
from covey.model.adapters import linear_layers
from covey.model.experts import fused_experts

BYTES = 0.5 + 4 / 64
"""For each weight: four bits, and its share of the float32 scale of a block of 64."""


def quantized_layers(model: Any) -> dict[str, nn.Linear]:
    """Those of an unquantised model that `nf4` replaces. It need not have weights."""
    if fused_experts(model):
        raise UserError(
            "model.quantization: most of this model's weights are routed experts, which bitsandbytes cannot quantise. "
            "Remove the setting, and use parallel.sharding=zero3 if the model does not fit."
        )
    # Mamba reads the weight of `dt_proj` without calling the layer.
    found = {name: model.get_submodule(name) for name in linear_layers(model) if not name.endswith(".dt_proj")}
    if not (layers := {name: layer for name, layer in found.items() if type(layer) is nn.Linear}):
        raise UserError("model.quantization: this model's decoder has no torch.nn.Linear layers. Remove the setting.")
    return layers


def is_nf4(stored: dict[str, Any]) -> bool:
    """Of a `quantization_config`."""
    return bool(stored.get("load_in_4bit")) and stored.get("bnb_4bit_quant_type") == "nf4"


def loading_options(auto_class: Any, model_config: Any, device: torch.device, trust: bool) -> dict[str, Any]:
    """For `from_pretrained`, which then quantises each layer as it reaches the device.

    The files are read as bfloat16 whatever the compute type, so that training and export round to the same 4 bits.
    """
    require_extra("qlora", "model.quantization", "bitsandbytes")
    options = {"dtype": torch.bfloat16, "device_map": {"": device}}
    if stored := getattr(model_config, "quantization_config", None):
        if not is_nf4(stored):
            raise UserError("model.quantization: this checkpoint is quantised otherwise. Name its unquantised version.")
        return options
    with torch.device("meta"):
        empty = auto_class.from_config(model_config, trust_remote_code=trust)
    chosen = quantized_layers(empty)
    kept = [name for name, module in empty.named_modules() if isinstance(module, nn.Linear) and name not in chosen]
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=kept)
    return options | {"quantization_config": settings}


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Makes a model that was loaded with `loading_options` compute in `dtype`, in both directions."""
    model.config.dtype = dtype
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16:
            weight.data = weight.detach().to(dtype)
    for layer in model.modules():
        if is_quantized(getattr(layer, "weight", None)):
            layer.compute_dtype = layer.weight.quant_state.dtype = dtype
            # On such processors a pass without gradient would repack the weights for a kernel that has no backward.
            layer.support_avx512bf16_for_cpu = False


def is_quantized(weight: Any) -> bool:
    return getattr(weight, "quant_state", None) is not None


def held_bytes(weight: Any, dtype: torch.dtype) -> float:
    """What a weight takes when the compute type is `dtype`. A quantised one's own elements are bytes that hold two."""
    return float(
        BYTES * math.prod(weight.quant_state.shape) if is_quantized(weight) else dtype.itemsize * weight.numel()
    )


def dense(weight: Any) -> Tensor:
    """The matrix that a weight stands for: itself, unless it is quantised."""
    if not is_quantized(weight):
        return weight  # type: ignore[no-any-return]
    from bitsandbytes.functional import dequantize_4bit

    matrix: Tensor = dequantize_4bit(weight.data, weight.quant_state)
    return matrix


def rounded_like(weight: Any, matrix: Tensor) -> Tensor:
    """The values that `matrix` would have if it were stored as `weight` is."""
    if not is_quantized(weight):
        return matrix.to(weight.device, weight.dtype)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    state = weight.quant_state
    options = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
    rounded: Tensor = dequantize_4bit(*quantize_4bit(matrix.to(weight.device, state.dtype), **options))
    return rounded


def dequantized(adapted: Any) -> Any:
    """A PEFT model, which is used up, over the values of its base's 4-bit weights.

    PEFT would merge an adapter by rounding the sum to 4 bits again, which loses most of what was learnt.
    """
    import peft

    settings = adapted.active_peft_config
    weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    base = adapted.unload().dequantize()
    base.is_loaded_in_4bit = False
    again = peft.get_peft_model(base, settings)
    peft.set_peft_model_state_dict(again, weights)
    return again
