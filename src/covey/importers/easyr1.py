"""EasyR1's settings, under their older and their current names."""

import re
from pathlib import Path
from typing import Any

from covey.importers import shared
from covey.importers.sources import read_text
from covey.importers.verl_common import (
    KL_ESTIMATORS,
    NORMALISERS,
    import_batches,
    import_offload,
    import_trainer,
    note_vllm,
)
from covey.recipe.ledger import Ledger, Rules

_ACTOR, _ROLLOUT = "worker.actor.", "worker.rollout."
_REWARD_NAMES = [f"worker.reward.{name}" for name in ("reward_function", "score_function", "compute_score")]
_REWARDS: dict[str, list[Any]] = {
    "math": [{"name": "math", "weight": 0.9}, {"name": "format", "weight": 0.1, "options": {"style": "think_boxed"}}],
    "r1v": [{"name": "math", "weight": 0.5}, {"name": "format", "weight": 0.5}],
}
_OFFLOAD = {
    f"{_ACTOR}fsdp.enable_cpu_offload": "weights",
    f"{_ACTOR}offload.offload_params": "weights",
    f"{_ACTOR}offload.offload_optimizer": "optimizer",
    "worker.ref.fsdp.enable_cpu_offload": "reference",
    "worker.ref.offload.offload_params": "reference",
}
_DEFAULTS = {
    "rollout.max_new_tokens": 512,
    "objective.normaliser": "token",
    "objective.std_epsilon": 1e-6,
    "objective.clip_high": 0.3,
    "objective.dual_clip": 3.0,
    "objective.kl_coef": 1e-3,
    "objective.kl_estimator": "kl",
    "objective.kl_in": "reward",
    "train.weight_decay": 0.01,
    "train.seed": 1,
    "parallel.sharding": "zero3",
}

RULES = Rules(
    copied={
        "data.train_files": "data.train",
        "data.val_files": "data.eval",
        "data.prompt_key": "data.prompt_key",
        "data.answer_key": "data.answer_key",
        "data.system_prompt": "data.system_prompt",
        "data.max_response_length": "rollout.max_new_tokens",
        "data.shuffle": "data.shuffle",
        "data.seed": "train.seed",
        "data.image_dir": "media.root",
        "data.video_fps": "media.fps",
        "data.min_pixels": "media.min_pixels",
        "data.max_pixels": "media.max_pixels",
        "algorithm.kl_coef": "objective.kl_coef",
        f"{_ACTOR}max_grad_norm": "train.max_grad_norm",
        f"{_ACTOR}ppo_epochs": "train.passes",
        f"{_ACTOR}clip_ratio_low": "objective.clip_low",
        f"{_ACTOR}clip_ratio_high": "objective.clip_high",
        f"{_ACTOR}clip_ratio_dual": "objective.dual_clip",
        f"{_ACTOR}model.model_path": "model.name",
        f"{_ACTOR}model.enable_gradient_checkpointing": "model.gradient_checkpointing",
        f"{_ACTOR}model.trust_remote_code": "model.trust_remote_code",
        f"{_ACTOR}model.freeze_vision_tower": "media.freeze_vision",
        f"{_ACTOR}optim.lr": "train.lr",
        f"{_ACTOR}optim.betas": "train.betas",
        f"{_ACTOR}optim.weight_decay": "train.weight_decay",
        f"{_ACTOR}optim.lr_warmup_ratio": "train.warmup",
        f"{_ACTOR}optim.lr_warmup_steps": "train.warmup",
        f"{_ACTOR}optim.min_lr_ratio": "train.min_lr_ratio",
        f"{_ROLLOUT}n": "rollout.group_size",
        f"{_ROLLOUT}temperature": "rollout.temperature",
        f"{_ROLLOUT}top_p": "rollout.top_p",
        f"{_ROLLOUT}gpu_memory_utilization": "vllm.memory_share",
        f"{_ROLLOUT}tensor_parallel_size": "vllm.tensor_parallel",
        f"{_ROLLOUT}enforce_eager": "vllm.eager",
        f"{_ROLLOUT}val_override_config.temperature": "eval.temperature",
        f"{_ROLLOUT}val_override_config.top_p": "eval.top_p",
        f"{_ROLLOUT}val_override_config.n": "eval.samples",
        "trainer.save_checkpoint_path": "output.dir",
        "trainer.save_model_only": "output.weights_only",
    },
    chosen={
        "algorithm.adv_estimator": ("objective.advantage", {"grpo": "standardised", "rloo": "leave_one_out"}),
        "algorithm.use_kl_loss": ("objective.kl_in", {True: "loss", False: "reward"}),
        "algorithm.kl_penalty": ("objective.kl_estimator", KL_ESTIMATORS),
        f"{_ACTOR}loss_avg_mode": ("objective.normaliser", NORMALISERS),
        f"{_ACTOR}loss_type": ("objective.loss", {"default": "clipped", "gspo": "sequence_clipped", "cispo": "cispo"}),
        f"{_ACTOR}optim.strategy": ("parallel.optimizer_dtype", {"adamw": "float32", "adamw_bf16": "bfloat16"}),
        f"{_ACTOR}optim.lr_scheduler_type": ("train.schedule", shared.SCHEDULES),
        f"{_ACTOR}optim.warmup_style": ("train.schedule", shared.SCHEDULES),
        f"{_ACTOR}fsdp.enable_full_shard": ("parallel.sharding", {True: "zero3", False: "zero2"}),
    },
    idle={
        shared.AUTOMATIC: "data.val_batch_size data.mini_rollout_batch_size data.filter_overlong_prompts_workers "
        f"{_ACTOR}micro_batch_size_per_device_for_update {_ACTOR}micro_batch_size_per_device_for_experience "
        f"{_ACTOR}padding_free {_ACTOR}dynamic_batching {_ACTOR}use_torch_compile {_ACTOR}fsdp.enable_rank0_init "
        f"{_ROLLOUT}enable_chunked_prefill {_ROLLOUT}limit_images {_ROLLOUT}max_num_batched_tokens "
        f"{_ROLLOUT}max_model_len worker.ref.fsdp.enable_rank0_init worker.reward.num_cpus",
        "the reference is sharded as the policy is": "worker.ref.fsdp.enable_full_shard",
        "covey keeps float32 weights, and computes in model.dtype": f"{_ACTOR}fsdp.torch_dtype {_ACTOR}fsdp.mp_*",
        "it applies only with an adaptive KL weight": "algorithm.kl_horizon algorithm.kl_target",
        "every reward is a function in covey": "worker.reward.reward_type",
        shared.ALWAYS_LOGGED: f"trainer.val_generations_to_log {_ROLLOUT}disable_tqdm",
        shared.ALWAYS_EVALUATED: "trainer.val_before_train",
        "covey always resumes a run of its own in output.dir": "trainer.find_last_checkpoint",
        "it applies only with a critic": "worker.critic.* trainer.critic_warmup algorithm.gamma algorithm.lam",
        "online_filtering is off": "algorithm.filter_* trainer.max_try_make_batch",
    },
    neutral={
        f"{_ACTOR}ulysses_size": 1,
        f"{_ACTOR}ulysses_sequence_parallel_size": 1,
        "algorithm.kl_type": "fixed",
        "trainer.val_only": False,
        "worker.reward.skip_special_tokens": True,
        f"{_ACTOR}model.lora.exclude_modules": ".*visual.*",
        **dict.fromkeys(("data.override_chat_template", "data.format_prompt", "trainer.load_checkpoint_path")),
    },
)
NAMES = RULES.names | {*_REWARD_NAMES, f"{_ACTOR}global_batch_size", f"{_ROLLOUT}top_k"}
"""The settings that can follow a section nested in their own, which a flattened table does not show."""
SECTIONS = {name.rpartition(".")[0] for name in NAMES} | {
    *("worker", "worker.ref", "worker.ref.offload", f"{_ACTOR}offload", f"{_ACTOR}model.lora"),
}


def import_easyr1(ledger: Ledger) -> None:
    ledger.settings = _DEFAULTS | ledger.settings
    _rewards(ledger)
    _data(ledger)
    import_batches(ledger, ("data.rollout_batch_size", 512), (f"{_ACTOR}global_batch_size", 256))
    current = "trainer.total_episodes" not in ledger
    import_trainer(
        ledger,
        epochs=("trainer.total_epochs", 15) if current else ("trainer.total_episodes", 10),
        steps="trainer.max_steps",
        evaluate="trainer.val_freq",
        keep="trainer.save_limit",
    )
    import_offload(ledger, _OFFLOAD)
    if ledger.take("algorithm.online_filtering", "objective.resample_rounds"):
        _filter(ledger)
    if ledger.take(f"{_ACTOR}model.lora.rank", "model.lora"):
        ledger.settings.setdefault("train.lr", 1e-6)  # Its default is the same under LoRA, and covey's is not.
        ledger.copy(f"{_ACTOR}model.lora.rank", "model.lora.rank")
        ledger.copy(f"{_ACTOR}model.lora.alpha", "model.lora.alpha")
        ledger.copy(f"{_ACTOR}model.lora.target_modules", "model.lora.targets", shared.lora_targets)
    else:
        ledger.dismiss(f"{_ACTOR}model.lora.*", "the adapter's rank is 0")
    ledger.copy(f"{_ROLLOUT}top_k", "rollout.top_k", lambda k: max(k, 0))
    ledger.follow(RULES)
    if ledger.take("algorithm.disable_kl", "objective.kl_coef"):
        ledger.settings["objective.kl_coef"] = 0.0
    note_vllm(ledger)


def _rewards(ledger: Ledger) -> None:
    name = next((name for name in _REWARD_NAMES if ledger.get(name)), _REWARD_NAMES[0])
    if name in ledger.mapped:  # It is the recipe's own.
        return
    # Either a bare name, or `folder/name.py:function`.
    file, _, function = str(ledger.take(name, "rewards", "math")).partition(":")
    if (stock := Path(file).stem) in _REWARDS and function in ("", "compute_score"):
        ledger.settings["rewards"] = _REWARDS[stock]
        ledger.notes.append(f"Built-in rewards stand for EasyR1's {stock}. If you edited its file, name it in rewards.")
    elif file.endswith(".py"):
        options = {key.rpartition(".")[2]: ledger.take(key, "rewards") for key in ledger.pending(f"{name}_kwargs.*")}
        ledger.settings["rewards"] = [{"name": f"{ledger.find(file) or file}:{function or 'main'}", "options": options}]
    else:
        ledger.settings["rewards"] = []
        ledger.refuse(name, "name it in rewards as file.py:function")


def _filter(ledger: Ledger) -> None:
    tries = ledger.whole("trainer.max_try_make_batch", "objective.resample_rounds", 20)
    ledger.settings["objective.resample_rounds"] = tries - 1 if tries > 0 else 19
    bounds = {"algorithm.filter_low": 0.01, "algorithm.filter_high": 0.99}
    ledger.settings["objective.keep_between"] = [ledger.take(n, "objective.keep_between", v) for n, v in bounds.items()]
    score = str(ledger.take("algorithm.filter_key", "objective.keep_by", "overall"))
    # EasyR1's own reward functions call `accuracy` what is `math` here.
    renamed = {"overall": None} | ({"accuracy": "math"} if ledger.settings.get("rewards") in _REWARDS.values() else {})
    ledger.settings["objective.keep_by"] = renamed.get(score, score)


def _data(ledger: Ledger) -> None:
    ledger.limit_prompts("data.max_prompt_length")
    ledger.dismiss("data.filter_overlong_prompts", "data.overlong is drop either way")
    for name, key, usual in (
        ("data.image_key", "data.image_key", "images"),
        ("data.video_key", "media.video_key", "videos"),
    ):
        # EasyR1 names these columns whether or not the data has them, and covey finds the usual names itself.
        if ledger.take(name, key, usual) != usual:
            ledger.copy(name, key)
    if template := ledger.get("data.format_prompt"):
        _instruction(ledger, read_text(path) if (path := ledger.find(template)) else str(template))


def _instruction(ledger: Ledger, template: str) -> None:
    """A template that only adds fixed words after the question."""
    if not (match := re.fullmatch(r"\s*\{\{\s*content(?:\s*\|\s*trim)?\s*\}\}((?:(?!\{[{%]).)+)", template, re.DOTALL)):
        ledger.refuse("data.format_prompt", "it is missing, or more than an instruction; see data.system_prompt")
        return
    key = ledger.instruction or "data.system_prompt"
    ledger.take("data.format_prompt", key)
    ledger.settings[key] = match[1].strip()
    if key == "data.system_prompt":
        ledger.notes.append(
            "The instruction of format_prompt is now a system message, and no longer ends the question."
        )
