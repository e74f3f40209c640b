"""Weights made ready for decoding, for the length of one call of the sampler: adapters merged, and products packed.

With few rows, a library spends much of each product repacking the weights, and an adapter adds four small operations to
it. Decoding does the same products hundreds of times, so it pays to prepare once. The weights' values never change.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from covey.kernels import table
from covey.kernels.overrides import is_foreign, override, restore
from covey.model.network import Network
from covey.model.quantization import dense, is_quantized
from covey.sampling.siblings import Product, find_siblings, join
from covey.sampling.sizing import free_bytes

_JOINING = {"cuda"}
_MERGED_SHARE = 1 / 3
"""Merged weights are a copy. If it needs more than this share of the free memory, the cache has better use for that."""


@contextmanager
def prepacked(network: Network) -> Iterator[list[int]]:
    """Yields the addresses of the merged and the unpacked weights."""
    layers = [*network.decoder.modules(), network.stock.get_output_embeddings()]
    adapted = [layer for layer in layers if _can_merge(layer)]
    if adapted and sum(layer.weight.nbytes for layer in adapted) > _MERGED_SHARE * free_bytes(network.device):
        adapted = []
    # A CPU has no fast product with 4-bit weights. A GPU has, and its memory is what they are there to save.
    packed: list[Any] = [
        m for m in layers if network.device.type == "cpu" and is_quantized(m._parameters.get("weight"))
    ]
    unpacked = network.dtype.itemsize * sum(layer.in_features * layer.out_features for layer in packed)
    if packed and unpacked > _MERGED_SHARE * free_bytes(network.device):
        packed = []
    covered = {part for layer in adapted for part in layer.modules()}
    plain = [layer for layer in layers if type(layer) is nn.Linear and not is_foreign(layer) and layer not in covered]
    weights: dict[Any, Tensor] = {layer: layer.weight for layer in plain}
    weights |= {layer: merged_weight(layer) for layer in adapted} | {layer: dense(layer.weight) for layer in packed}
    products = _join_siblings(network, weights) if network.fast and network.device.type in _JOINING else {}
    addresses = [weights[layer].data_ptr() for layer in (*adapted, *packed)]
    with ExitStack() as undo:
        while weights:
            layer, weight = weights.popitem()  # A kernel that packs a copy has no more need of it.
            product = products.get(layer) or table.prepack(weight.detach(), layer.bias)
            run = (
                partial(_run_merged, product, [*layer.active_adapters]) if layer in covered else partial(_run, product)
            )
            override(layer, run)
            undo.callback(restore, layer, run)
        yield addresses


def _join_siblings(network: Network, weights: dict[Any, Tensor]) -> dict[Any, Product]:
    products: dict[Any, Product] = {}
    for layers in find_siblings(network.decoder):
        if all(layer in weights for layer in layers):
            own = [weights[layer] for layer in layers]
            if not all(isinstance(weight, nn.Parameter) for weight in own):
                # A parameter that moved in with a copy would keep it alive.
                own = [weight.detach() if isinstance(weight, nn.Parameter) else weight for weight in own]
            products |= zip(layers, join(own, [cast(Any, layer).bias for layer in layers]) or [], strict=False)
    return products


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """W + s B A, for a LoRA layer."""
    base = layer.base_layer.weight
    weight: Tensor = base.to(torch.promote_types(base.dtype, torch.float32), copy=True)
    for name in _adapters(layer):
        weight.addmm_(
            *(part[name].weight.to(weight) for part in (layer.lora_B, layer.lora_A)), alpha=layer.scaling[name]
        )
    return _round_without_bias(weight) if base.dtype == torch.bfloat16 else weight


def _round_without_bias(weight: Tensor) -> Tensor:
    """To bfloat16, up or down by chance. To the nearest, an update below half a step would vanish from every weight.

    The chances are the same in every call. A row's number xor a column's is uniform and pairwise independent, which is
    all that the error of a product depends on.
    """
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.randint(1 << 16, (n,), generator=generator, dtype=torch.int32) for n in weight.shape)
    bits = weight.view(torch.int32).add_(rows.to(weight.device)[:, None] ^ columns.to(weight.device))
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _can_merge(layer: Any) -> bool:
    """Plain LoRA on an unquantised linear layer, with nothing hooked onto its parts."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    base, parts = layer.base_layer, list(layer.modules())
    return (
        type(base) is nn.Linear
        and base.weight.dtype != torch.float16
        and not (layer.disable_adapters or layer.merged or layer.lora_variant)
        and not any(layer.lora_B[name].bias is not None for name in _adapters(layer))
        and not any(is_foreign(part) for part in (layer, base))
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts[1:])
    )


def _run(product: Product, layer: nn.Module, forward: Any, inputs: Tensor) -> Tensor:
    return product(inputs)


def _run_merged(product: Product, names: list[str], layer: Any, forward: Any, inputs: Tensor) -> Any:
    """An intervention may switch adapters for a pass of its own."""
    return forward(inputs) if layer.disable_adapters or layer.active_adapters != names else product(inputs)
