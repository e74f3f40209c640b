"""A vision tower's unmasked attention by the CPU's kernel. Whatever else is asked of it goes to stock SDPA."""

from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from covey.cpu.attention import Span, Tree, attention_library

_IMPLEMENTATION = "covey_tower"


def use_cpu_attention(vision_config: Any, wanted: bool) -> None:
    if vision_config._attn_implementation in ("sdpa", _IMPLEMENTATION):
        vision_config._attn_implementation = _IMPLEMENTATION if wanted else "sdpa"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    library = attention_library(query, key, value)
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    extras = attention_mask, options.get("position_bias"), options.get("softcap")
    plain = not causal and not options.get("dropout") and all(extra is None for extra in extras)
    if not (library and library.multiplies(query.dtype) and plain and query.shape == key.shape):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    pictures, heads, patches, width = query.shape
    rows = [tensor.transpose(1, 2).reshape(1, -1, heads, width).transpose(1, 2) for tensor in (query, key, value)]
    output = _side_by_side(pictures, patches).attend(library, rows, options.get("scaling") or width**-0.5, None)
    return output.view(pictures, patches, heads, width), None


@lru_cache(maxsize=64)
def _side_by_side(pictures: int, patches: int) -> Tree:
    return Tree([Span(first, first + patches, 0, -1) for first in range(0, pictures * patches, patches)], causal=False)


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
