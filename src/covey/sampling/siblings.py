"""Linear layers that read the same input, as one product. On a GPU, a small product takes mostly its start-up."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from covey.kernels import table

Product = Callable[[Tensor], Tensor]

_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def find_siblings(model: nn.Module) -> Iterator[list[nn.Module]]:
    for module in model.modules():
        children = dict(module.named_children())
        yield from ([children[name] for name in names] for names in _NAMES if children.keys() >= {*names})


def join(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Product] | None:
    """A product for each layer, of which the first that is called does the work of all. None if they do not fit."""
    present = [bias for bias in biases if bias is not None]
    if len({(weight.shape[1], weight.dtype) for weight in weights}) > 1 or 0 < len(present) < len(biases):
        return None
    whole = table.prepack(_end_to_end(weights), _end_to_end(present) if present else None)
    sizes = [len(weight) for weight in weights]
    waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def run(number: int, inputs: Tensor) -> Tensor:
        if number not in waiting or waiting[number][0] is not inputs:
            waiting.update(enumerate((inputs, part) for part in whole(inputs).split(sizes, -1)))
        return waiting.pop(number)[1]

    return [partial(run, number) for number in range(len(weights))]


def _end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors as one. They move into it for good, so it takes no memory and has the same address next time."""
    first, sizes = tensors[0].detach(), [len(tensor) for tensor in tensors]
    if first.is_contiguous() and first.untyped_storage().nbytes() == sum(tensor.nbytes for tensor in tensors):
        whole = first.as_strided((sum(sizes), *first.shape[1:]), first.stride(), 0)
        if all(part.is_set_to(tensor) for part, tensor in zip(whole.split(sizes), tensors, strict=True)):
            return whole
    with torch.inference_mode(False), torch.no_grad():
        whole = torch.cat(list(tensors))
        for tensor, part in zip(tensors, whole.split(sizes), strict=True):
            tensor.data = part
    return whole
