"""AdamW on the master weights, with its schedule, clipping, and refusal of non-finite gradients."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from covey.config.train import TrainConfig
from covey.errors import UserError
from covey.training.weights import Weights


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """The rate of zero-based `step`. Neither the first step nor the last is wasted on a rate of zero."""
    warmup = math.ceil(config.warmup * steps if config.warmup < 1 else config.warmup)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / max(1, steps - warmup)
    return (
        config.lr * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


class Optimizer:
    def __init__(self, weights: Weights, config: TrainConfig) -> None:
        self._weights, self._config = weights, config
        self._masters = weights.unfrozen()
        if not self._masters:
            raise UserError("This stage has no weights to train. Unfreeze some, or remove the stage.")
        self._adam = torch.optim.AdamW(
            self._masters.values(), config.lr, config.betas, config.epsilon, config.weight_decay, fused=True
        )

    def step(self, lr: float) -> float:
        """Applies the gradients, unless they are not finite, and clears them. Returns their norm before clipping."""
        gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients)
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if math.isfinite(norm):
            if (limit := self._config.max_grad_norm) and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + 1e-6))
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            self._weights.publish()
        self._adam.zero_grad()
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The live state, for a checkpoint to read or fill."""
        for master in self._masters.values():
            if not self._adam.state[master]:
                step = torch.zeros((), device=master.device)
                self._adam.state[master] = {
                    "step": step,
                    "exp_avg": torch.zeros_like(master),
                    "exp_avg_sq": torch.zeros_like(master),
                }
        return {
            f"{name}/{key}": tensor
            for name, master in self._masters.items()
            for key, tensor in self._adam.state[master].items()
        }
