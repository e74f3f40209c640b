"""Estimators of KL(policy ‖ reference) at one token (Schulman 2020). Each takes d = log reference − log policy, [N]."""

from collections.abc import Callable

from torch import Tensor

Estimator = Callable[[Tensor], Tensor]


def k3(d: Tensor) -> Tensor:
    """e^d − d − 1, with d bounded so that one unlikely token cannot overflow."""
    d = d.clamp(-20, 20)
    return d.expm1() - d


ESTIMATORS: dict[str, Estimator] = {
    "k3": k3,
    "low_var_kl": lambda d: k3(d).clamp(max=10),
    "kl": lambda d: -d,
    "abs": lambda d: d.abs(),
    "mse": lambda d: d.square() / 2,
}
