"""The learning rate of adapters, where no setting gives one."""

from pathlib import Path

from covey.config.layers import merge
from covey.config.model import ModelConfig
from covey.config.schema import C
from covey.config.text import read_settings

_RATES = {"rl": 1e-5, "sft": 2e-4}
"""Ten times what is usual for full fine-tuning, as TRL's guide to PEFT advises."""


def with_adapter_rates(config: C, ask_hub: bool = False) -> C:
    """`config`, with a rate for each stage that has none, if it trains an adapter.

    Only the hub knows whether a hub name holds one. Loading a config does not wait for it, and starting a run does.
    """
    if "lr" in config.train.model_fields_set or not _trains_adapter(config.model, ask_hub):
        return config
    if not config.stages:
        return config.model_copy(update={"train": config.train.model_copy(update={"lr": _rate(config, "", config)})})
    stages = dict(config.stages)
    for name, stage in config.by_stage().items():
        changes = stages[name] or {}
        stages[name] = changes | {"train": {"lr": _rate(config, name, stage), **(changes.get("train") or {})}}
    return config.model_copy(update={"stages": stages})


def _trains_adapter(model: ModelConfig, ask_hub: bool) -> bool:
    if model.lora or not ask_hub:
        return bool(model.lora) or (Path(model.name) / "adapter_config.json").exists()
    from covey.model.origin import find_origin

    return find_origin(model).adapter is not None


def _rate(config: C, name: str, stage: C) -> float:
    """A run that began at the rate of full fine-tuning goes on at it, under the command that started it."""
    file, metrics = Path(config.output.dir, "config.yaml"), Path(config.output.dir, "metrics.jsonl")
    if file.is_file() and metrics.is_file() and metrics.stat().st_size:
        stored = read_settings(file)
        if merge(stored, (stored.get("stages") or {}).get(name) or {}).get("train", {}).get("lr") == config.train.lr:
            return config.train.lr
    return _RATES[stage.train.method]
