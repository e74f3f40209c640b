"""Estimates each device's memory from the model's config alone, and finds a layout that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from covey.checks.findings import Finding
from covey.checks.shape import Shape, measure
from covey.config.layers import Settings, merge, nest
from covey.config.schema import Config
from covey.model.head import CHUNK_ELEMENTS
from covey.model.loading import USUAL_PROMPT_TOKENS
from covey.sampling.sizing import MOST_ROWS, PLAIN_COPIES, allowance, cache_bytes
from covey.training.learner import _MICRO_BATCH_TOKENS

GIB = 1 << 30
_USABLE = 0.9
"""The rest goes to the runtime, communication buffers and fragmentation."""
_GPUS_A_NODE = 8


@dataclass(frozen=True)
class Device:
    capacity: int = 80 * GIB
    kind: str = "cuda"
    auto_itemsize: int = 2
    """Bytes of the compute type that `model.dtype: auto` means there."""


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, dict[str, float]]
    """Bytes on one device in each phase of a step, by what they hold."""
    host: float
    """Bytes that one rank offloads."""

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    def __str__(self) -> str:
        phase, parts = max(self.phases.items(), key=lambda item: sum(item[1].values()))
        listed = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in parts.items() if size >= 0.05 * GIB)
        return f"{self.peak / GIB:,.1f} GiB at the peak, in {phase}" + (f" ({listed})" if listed else "")


def estimate(config: Config, model: Any, device: Device | None = None, prompt_tokens: int | None = None) -> Estimate:
    """For one stage's settings. `model` is a Transformers config, or the `Shape` measured from one."""
    shape = model if isinstance(model, Shape) else measure(config.model, model)
    device = device or Device()
    prompt = prompt_tokens or config.data.max_prompt_tokens or USUAL_PROMPT_TOKENS
    return _Ledger(config, shape, device, prompt).estimate()


class _Ledger:
    def __init__(self, config: Config, shape: Shape, device: Device, prompt_tokens: int) -> None:
        self._config, self._shape, self._device, self._prompt = config, shape, device, prompt_tokens
        self._itemsize = {"auto": device.auto_itemsize, "bfloat16": 2, "float32": 4}[config.model.dtype]
        parallel = config.parallel
        ranks = parallel.processes * parallel.nodes
        self._sharded = parallel.sharding != "none" and (ranks > 1 or "weights" in parallel.offload)
        self._shards = min(ranks, parallel.shard_size or ranks) if self._sharded else 1
        self._samples = config.train.method == "rl"
        self._groups = math.ceil(config.train.prompts_per_step / ranks)
        self._group_size = config.rollout.group_size if self._samples else 1

    def estimate(self) -> Estimate:
        config, state = self._config, self._state()
        offload = set(config.parallel.offload) if self._device.kind == "cuda" else set()
        with_weights = {"weights", "gradients", "optimizer", "frozen models"}
        away = with_weights if "weights" in offload and self._sharded else set()
        host = sum(state.pop(name) for name in away | offload & {"optimizer", "reference"})
        if config.vllm.enabled and not config.vllm.sleep and self._samples:
            state["vLLM"] = self._vllm()
        training = state | {"gathered weights": self._gathered(), "output head": self._head()}
        phases = {"training": training | {"activations": self._activations(sum(training.values()))}}
        if self._samples:
            held = {name: size for name, size in state.items() if name != "gradients"}
            phases["sampling"] = held | self._sampler(sum(held.values()))
        return Estimate(phases, host)

    def _state(self) -> dict[str, float]:
        """What lasts from step to step, and the gradients."""
        config, shape, itemsize = self._config, self._shape, self._itemsize
        # FSDP2 casts from the float32 masters as it gathers; unsharded, a narrow copy stands beside them.
        master = 4 if self._sharded or itemsize == 4 else 4 + itemsize
        needs_reference = self._samples and config.objective.kl_coef > 0 and not shape.adapted
        sizes = {
            "weights": master * shape.trained
            + itemsize * (shape.weights - shape.trained)
            - shape.saved_bytes(itemsize),
            "gradients": 4 * shape.trained,
            "optimizer": (8 if config.parallel.optimizer_dtype == "float32" else 4) * shape.trained,
            "reference": shape.trained * (shape.reference_bytes or itemsize * needs_reference),
            "lagging sampler": itemsize * shape.trained * (self._samples and config.rollout.sync_every > 1),
            "frozen models": itemsize * shape.frozen_weights,
        }
        sharded = {name: size / self._shards for name, size in sizes.items()}
        return sharded | {"reward models": itemsize * shape.reward_weights}

    def _gathered(self) -> float:
        """ZeRO-3 holds the layer that runs, the next, and what lies outside layers. Each has its gradient in turn."""
        if not self._sharded:
            return 0
        shape = self._shape
        whole = (
            shape.weights
            if self._config.parallel.sharding == "zero2"
            else shape.other_weights + 2 * shape.layer_weights
        )
        gradient = max(shape.other_weights, shape.layer_weights) * shape.trained / shape.weights
        # A frozen model runs before the policy does, and releases each layer even under ZeRO-2.
        frozen = (self._itemsize * (model.other_weights + 2 * model.layer_weights) for model in shape.frozen)
        return max([self._itemsize * whole + (self._itemsize + 4) * gradient, *frozen])

    def _head(self) -> float:
        """A chunk's logits, log-probabilities and probabilities, and the head's own gradient."""
        shape = self._shape
        chunk = min(CHUNK_ELEMENTS[self._device.kind], self._micro_batch() * shape.vocabulary)
        return 3 * 4 * chunk + 4 * shape.width * shape.vocabulary * (not shape.adapted)

    def _micro_batch(self) -> int:
        config = self._config
        budget = config.train.micro_batch_tokens or max(_MICRO_BATCH_TOKENS[self._device.kind], 2 * self._prompt)
        prompts = 1 if self._shape.fast else self._group_size
        everything = self._groups * (prompts * self._prompt + self._group_size * config.rollout.max_new_tokens)
        return max(min(budget, everything), self._prompt + config.rollout.max_new_tokens)

    def _activations(self, taken: float) -> float:
        shape, setting = self._shape, self._config.model.gradient_checkpointing
        per_element = self._micro_batch() * self._itemsize
        # Eager attention keeps its probabilities in float32, and again as it multiplies by them.
        length = self._prompt + self._config.rollout.max_new_tokens
        scores = 0 if shape.fast else self._micro_batch() * length * shape.scored_heads * (4 + self._itemsize)
        kept = per_element * shape.layers * shape.layer_activations + scores
        least = min(kept, per_element * shape.layers * shape.width + 2 * kept / shape.layers)
        if setting == "auto":
            return max(least, min(kept, 0.7 * self._device.capacity - taken))
        return least if setting else kept

    def _sampler(self, taken: float) -> dict[str, float]:
        config, shape = self._config, self._shape
        if config.vllm.enabled:
            return {"vLLM": self._vllm()}
        weights = self._itemsize * shape.weights * self._sharded
        free, kind = _USABLE * self._device.capacity - taken - weights, self._device.kind
        token, state = self._itemsize * shape.cache, 4 * shape.state
        if shape.fast:
            cache = cache_bytes(config.rollout, token, free, kind, self._groups, self._prompt, state)
        else:
            rows = min(self._groups * self._group_size, config.rollout.max_rows or MOST_ROWS[kind])
            row = PLAIN_COPIES * token * (self._prompt + config.rollout.max_new_tokens) + state
            allowed = PLAIN_COPIES * token * (config.rollout.cache_tokens or 0) or allowance(free, kind)
            cache = min(rows * row, max(row, allowed))
        return {"sampler's weights": weights, "cache": cache}

    def _vllm(self) -> float:
        """Its share, or what its weights and one group's cache need if that is more."""
        config, shape = self._config, self._shape
        tokens = self._prompt + self._group_size * config.rollout.max_new_tokens
        needed = self._itemsize * (shape.weights + shape.cache * tokens) / config.vllm.tensor_parallel
        return max(needed, config.vllm.memory_share * self._device.capacity)


def suggest_layout(config: Config, shape: Shape, device: Device, prompt_tokens: int | None = None) -> Settings | None:
    """The settings to change so that the stage fits: on the fewest devices, and there with the least slowing."""
    given = config.model_dump(exclude={"stages"})
    for changes in _layouts(config, device):
        if estimate(_changed(config, changes), shape, device, prompt_tokens).peak <= _USABLE * device.capacity:
            return {key: value for key, value in changes.items() if value != _setting(given, key)}
    return None


def _changed(config: Config, changes: Settings) -> Config:
    return type(config).model_validate(merge(config.model_dump(exclude={"stages"}), nest(changes)))


def _layouts(config: Config, device: Device) -> Iterator[Settings]:
    parallel = config.parallel
    sizes = [(parallel.processes, parallel.nodes)]
    offloads: list[list[str]] = [[]]
    if device.kind == "cuda":
        more = [(min(2**power, _GPUS_A_NODE), max(1, 2**power // _GPUS_A_NODE)) for power in range(1, 10)]
        sizes += [size for size in more if math.prod(size) > math.prod(sizes[0])]
        offloads += [["optimizer", "reference"], ["weights", "optimizer", "reference"]]
    for (processes, nodes), offload, small in product(sizes, offloads, (False, True)):
        whole = config.model.quantization or (processes * nodes == 1 and "weights" not in offload)
        if whole and "weights" in offload:
            continue
        for sharding in ["none"] if whole else ["zero2", "zero3"]:
            layout = {
                "processes": processes,
                "nodes": nodes,
                "sharding": sharding,
                "shard_size": None,
                "offload": offload,
            }
            changes: Settings = {f"parallel.{key}": value for key, value in layout.items()}
            if small:
                changes |= {"parallel.optimizer_dtype": "bfloat16", "model.gradient_checkpointing": "auto"}
                changes["train.micro_batch_tokens"] = _MICRO_BATCH_TOKENS[device.kind] // 4
            yield changes
            if config.vllm.enabled and processes > config.vllm.tensor_parallel:
                yield changes | {"vllm.tensor_parallel": processes, "vllm.memory_share": 0.3}


def _setting(settings: Settings, key: str) -> Any:
    section, name = key.split(".")
    return settings[section][name]


def check_memory(config: Config, shape: Shape, device: Device, prompt_tokens: int | None = None) -> Finding:
    found = estimate(config, shape, device, prompt_tokens)
    ranks = config.parallel.processes * config.parallel.nodes
    holder = (
        "this machine has" if device.kind == "cpu" else "the GPU has" if ranks == 1 else f"each of {ranks} GPUs has"
    )
    text = f"about {found}{'' if shape.fast else ', on the plain path'}; {holder} {device.capacity / GIB:,.0f} GiB."
    if found.host:
        text += f" Each rank offloads {found.host / GIB:,.1f} GiB to its host."
    if found.peak <= _USABLE * device.capacity:
        return Finding("ok", "memory", text)
    if layout := suggest_layout(config, shape, device, prompt_tokens):
        remedy = f"This fits: {' '.join(f'{key}={_spelt(value)}' for key, value in layout.items())}"
        if host := estimate(_changed(config, layout), shape, device, prompt_tokens).host:
            remedy += f"\nEach rank then needs {host / GIB:,.0f} GiB on its host."
    else:
        remedy = "No layout fits. Use a smaller model or shorter rollouts."
    if not shape.adapted:
        remedy += "\nAdapters (model.lora.rank=16) need less."
    if device.kind == "cpu":
        remedy += "\nTo estimate for GPUs, add --gpu-memory 80."
    return Finding("fault" if found.peak > device.capacity else "warning", "memory", text, remedy)


def _spelt(value: Any) -> str:
    """As an override on a command line."""
    return f"'[{','.join(value)}]'" if isinstance(value, list) else "null" if value is None else str(value)
