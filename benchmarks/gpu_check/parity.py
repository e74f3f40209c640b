"""The sampler's and the trainer's numbers on the fast path, beside the stock model's in float32."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.findings import Findings
from benchmarks.models import TINY, write_model
from covey.config.rollout import RolloutConfig
from covey.kernels.cuda.trust import relative_error
from covey.model.pack import Pack
from covey.policy.base import Policy
from covey.rollouts import Group, Prompt
from covey.runs.settings import load_config
from covey.sampling import engine

_FLOAT32 = {"log-probabilities": 1e-3, "gradient": 1e-2}
"""The mean gap, and the relative error, that the order of float32 sums explains."""
_SLACK = 3
"""In bfloat16 the fast path may be this many times as far from float32 as the stock model is."""


def check_qwen(findings: Findings) -> None:
    compare(findings, "qwen2.5-1.5b")
    compare(findings, "qwen3-8b", num_hidden_layers=4)


def check_families(findings: Findings) -> None:
    """Capped scores and a window; sinks and experts."""
    compare(findings, "gemma2-2b", num_hidden_layers=2, sliding_window=16, attn_logit_softcapping=1.0)
    # In float32, PyTorch's product for experts reads their loads into the host, which no graph can do.
    compare(findings, "gpt-oss-20b", ["bfloat16"], num_hidden_layers=2, sliding_window=16, num_local_experts=4)


def check_hybrid(findings: Findings) -> None:
    """A part of its own, since flash-linear-attention tunes each of its kernels at first use."""
    compare(
        findings, "hybrid", vocab_size=49152, layer_types=["linear_attention", "full_attention"], num_hidden_layers=2
    )


def compare(findings: Findings, name: str, dtypes: Sequence[str] = ("float32", "bfloat16"), **changes: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), name, **changes | (TINY if findings.tiny else {}))
        stock = _load(findings, model, "float32", "plain")
        for dtype in dtypes:
            label = f"{name} in {dtype}"
            with findings.without_fallback(label):
                policy = _load(findings, model, dtype, "fast")
                groups = _sample(findings, policy, label)
                logprobs, gradient = _train(policy, [groups])
            exact, limits = _train(stock, [[group] for group in groups]), _FLOAT32
            if dtype == "bfloat16":
                policy = _load(findings, model, dtype, "plain")
                rounded = _train(policy, [[group] for group in groups])
                errors = _gap(rounded[0], exact[0]), float(relative_error(rounded[1], exact[1]))
                limits = {key: _SLACK * error for key, error in zip(_FLOAT32, errors, strict=True)}
            sampled = logprobs.new_tensor([p for group in groups for r in group.rollouts for p in r.logprobs])
            for who, own in {"sampler": sampled, "trainer": logprobs}.items():
                findings.at_most(f"{label}: the {who}'s gap", _gap(own, exact[0]), limits["log-probabilities"])
            findings.at_most(f"{label}: gradient", float(relative_error(gradient, exact[1])), limits["gradient"])


def _load(findings: Findings, model: Path, dtype: str, path: str) -> Policy:
    recipe, config = load_config("grpo", [{"model": {"name": str(model), "dtype": dtype, "path": path}}])
    policy = recipe.build(config, findings.device)
    for weight in policy.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    return policy


def _sample(findings: Findings, policy: Policy, label: str) -> list[Group]:
    """Groups of unequal lengths: some from a cache that holds them all, and some from one that must put rows back."""
    sizes = [(20, 40), (33, 9)] if findings.tiny else [(300, 1100), (97, 17), (13, 260)]
    generator, prompts = torch.Generator().manual_seed(1), []
    for number, (length, limit) in enumerate(sizes):
        tail = torch.randint(3, policy.network.config.vocab_size, (length,), generator=generator).tolist()
        prompts.append(Prompt(str(number), [1, 2, 3, *tail], max_new_tokens=limit))
    longest = max(limit for _, limit in sizes)
    settings = RolloutConfig(group_size=3, min_new_tokens=longest, max_new_tokens=longest)

    def counted(settings: RolloutConfig, seed: int) -> tuple[list[Group], Counter[str]]:
        before = Counter(engine.totals)
        return policy.sample(prompts, settings, seed), engine.totals - before

    if findings.device.type == "cuda":
        counted(settings, 0)
    with torch.no_grad():  # As an update does: a new version of each weight, at the old address.
        for weight in policy.parameters():
            weight.mul_(1)
    groups, passes = counted(settings, 1)
    if findings.device.type == "cuda":
        findings.require(f"{label}: every step is a graph", passes["replayed"] and not passes["eager"], dict(passes))
        findings.require(f"{label}: graphs outlive an update", not passes["recorded"], dict(passes))
    cramped, passes = counted(settings.model_copy(update={"cache_tokens": sizes[0][0] + 2 * longest}), 2)
    findings.require(f"{label}: a small cache puts rows back", passes["put back"], dict(passes))
    return groups + cramped


class _Likelihood:
    needs_preview = False

    def __call__(self, logprobs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        return -(logprobs + entropy).sum()


def _train(policy: Policy, batches: list[list[Group]]) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the first layer's gradient, which every later layer's backward pass reaches."""
    logprobs = []
    for groups in batches:
        pack = Pack([(group.prompt, group.rollouts) for group in groups], policy.network.device)
        scores = policy(pack, policy.distribution(1.0), _Likelihood())
        scores.loss.backward()
        logprobs.append(scores.logprobs)
    gradient = torch.cat([weight.grad.flatten().float() for weight in policy.network.layers[0].parameters()])
    policy.zero_grad()
    return torch.cat(logprobs), gradient


def _gap(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).abs().mean())
