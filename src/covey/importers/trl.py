"""TRL's GRPO and SFT flags, and those of open-r1 and of the forks that add pictures."""

import math
import re
from typing import Any

from covey.importers import shared
from covey.importers.layout import import_deepspeed
from covey.importers.trl_rules import DEFAULTS, FORK_DEFAULTS, GRPO_DEFAULTS, REWARDS, RULES, SFT_DEFAULTS
from covey.recipe.ledger import Ledger, Rules, as_list, product

_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32"}


def import_trl(ledger: Ledger) -> None:
    if ledger.environment is None:
        ledger.settings["parallel.processes"] = ledger.count("num_processes", "parallel.processes")
        if "num_processes" not in ledger:
            ledger.notes.append("This file has no number of processes, so the batch is that of one. Import the script.")
    updates = _sft(ledger) if ledger.trainer == "trl-sft" else _grpo(ledger, fork=ledger.trainer == "trl-0.14")
    _length(ledger, updates)
    _model(ledger)
    _data(ledger)
    import_deepspeed(ledger, "deepspeed")
    shared.import_trackers(ledger, "report_to")
    ledger.follow(RULES)
    if isinstance(peak := ledger.settings["train.lr"], int | float):
        ledger.copy("lr_scheduler_kwargs.min_lr", "train.min_lr_ratio", lambda floor: floor / (peak or 1))
    if ledger.get("lr_scheduler_type") != "cosine_with_min_lr":
        ledger.settings.pop("train.min_lr_ratio", None)


def _grpo(ledger: Ledger, fork: bool) -> int:
    ledger.settings = DEFAULTS | GRPO_DEFAULTS | (FORK_DEFAULTS if fork else {}) | ledger.settings
    ledger.notes.append(
        "This reads as a fork of TRL 0.14: per_device_train_batch_size counts prompts, and the fork's defaults apply."
        if fork
        else "This reads as TRL 1.20: per_device_train_batch_size counts completions, and its defaults apply."
    )
    _objective(ledger)
    _rewards(ledger)
    return _batch(ledger, counts_prompts=fork)


def _sft(ledger: Ledger) -> int:
    ledger.settings = DEFAULTS | SFT_DEFAULTS | ledger.settings
    ledger.notes.append("This reads as SFT. Only the assistant's tokens carry loss.")
    ledger.take("stage", "train.method")
    ledger.copy("eos_token", "model.stop_tokens", as_list)
    for name in ledger.pending("*_only_loss"):
        if ledger.get(name):
            ledger.idle[name] = "only the assistant's tokens ever carry loss"
    for name in filter(ledger.get, ("max_length", "max_seq_length", "cutoff_len")):
        ledger.refuse(name, "covey never cuts a row; data.overlong=drop leaves out those beyond the model's context")
    return _batch(ledger, counts_prompts=True)


def _batch(ledger: Ledger, counts_prompts: bool) -> int:
    """Returns the optimiser updates in one of covey's steps."""
    key = "train.prompts_per_step"
    each = ledger.count("per_device_train_batch_size", key, 8)
    if counts_prompts:
        ledger.settings[key] = product(each, ledger.count("gradient_accumulation_steps", key), *ledger.ranks)
        return 1
    ledger.copy("num_generations", "rollout.group_size")
    group = ledger.whole("num_generations", key, 8, least=1)
    accumulated = ledger.whole("gradient_accumulation_steps", key, 1, least=1)
    micro_batches = ledger.whole("steps_per_generation", key, accumulated, least=1)
    completions = [each, micro_batches, *ledger.ranks]
    if ledger.get("generation_batch_size") is not None:
        total = ledger.whole("generation_batch_size", key, least=1)
        at_once = product(each, *ledger.ranks)
        completions, micro_batches = [total], total // at_once if isinstance(at_once, int) else accumulated
        if not isinstance(at_once, int):
            ledger.notes.append(
                "The number of processes is not known, so a step makes one update. See train.minibatches."
            )
    elif micro_batches < accumulated:  # One update then spans several rounds of sampling from the same weights.
        completions[1] = micro_batches = accumulated
    prompts = ledger.settings[key] = ledger.prompts_in(*completions, group_size=group)
    minibatches = max(1, micro_batches // accumulated)
    if isinstance(prompts, int) and minibatches > prompts:
        ledger.notes.append(f"covey keeps a group in one update, so a step makes {prompts} and not {minibatches}.")
    passes = ledger.whole("num_iterations", "train.passes", 1, least=1)
    ledger.settings["train.minibatches"] = min(minibatches, prompts) if isinstance(prompts, int) else minibatches
    ledger.settings["train.passes"] = passes
    return minibatches * passes


def _length(ledger: Ledger, updates: int) -> None:
    """TRL counts optimiser updates, where covey counts rounds of sampling."""

    def steps(count: Any) -> Any:
        return count if count < 1 else math.ceil(count / updates)

    if updates > 1:
        ledger.notes.append(f"One covey step makes {updates} of TRL's updates, so counts of steps are divided by that.")
    ledger.copy("num_train_epochs", "train.epochs")
    ledger.copy("max_steps", "train.steps", lambda count: shared.positive(steps(count)))
    if ledger.settings.get("train.steps") is not None:
        ledger.settings["train.epochs"] = None
    ledger.copy("warmup_ratio", "train.warmup")
    if ledger.take("warmup_steps", "train.warmup"):
        ledger.copy("warmup_steps", "train.warmup", steps)

    evaluation = "evaluation_strategy" if "evaluation_strategy" in ledger else "eval_strategy"
    for strategy, interval, key, default in (
        ("save_strategy", "save_steps", "output.save_every", "steps"),
        (evaluation, "eval_steps", "eval.every", "no"),
    ):
        how, every = ledger.take(strategy, key, default), ledger.take(interval, key, 500)
        if how == "steps" and not (isinstance(every, float) and every < 1):
            ledger.settings[key] = steps(500)
            ledger.copy(interval, key, steps)
        elif how != "no":
            ledger.refuse(interval if how == "steps" else strategy, f"covey counts this in steps; set {key}")
        elif key == "output.save_every":
            ledger.settings[key] = 0


def _model(ledger: Ledger) -> None:
    ledger.follow(Rules(chosen=dict.fromkeys(("dtype", "torch_dtype"), ("model.dtype", _DTYPES))))
    if ledger.get("model_revision") != "main":
        ledger.copy("model_revision", "model.revision", str)
    if ledger.take("bf16", "model.dtype"):
        ledger.settings["model.dtype"] = "bfloat16"
    if "flash" in str(ledger.get("attn_implementation")):
        ledger.dismiss("attn_implementation", "covey brings its own attention, which needs no flash-attn package")
    if ledger.take("use_peft", "model.lora"):
        ledger.settings |= {"model.lora.rank": 16, "model.lora.alpha": 32, "model.lora.targets": ["q_proj", "v_proj"]}
        names = {"lora_r": "rank", "lora_alpha": "alpha", "use_rslora": "rank_stabilised"}
        ledger.follow(Rules(copied={name: f"model.lora.{key}" for name, key in names.items()}))
        ledger.copy("lora_target_modules", "model.lora.targets", shared.lora_targets)
        if ledger.get("load_in_4bit") and ledger.take("bnb_4bit_quant_type", "model.quantization", "nf4") == "nf4":
            ledger.copy("load_in_4bit", "model.quantization", lambda _: "nf4")
    else:
        ledger.dismiss("lora_* use_rslora", "use_peft is off")
    betas = [ledger.take(f"adam_beta{n}", "train.betas", default) for n, default in ((1, 0.9), (2, 0.999))]
    ledger.settings["train.betas"] = betas
    if re.fullmatch(r"adamw_(torch|torch_fused|hf)", str(ledger.get("optim"))):
        ledger.dismiss("optim", "covey always uses AdamW")
    ledger.copy("max_grad_norm", "train.max_grad_norm", shared.positive)
    if sharding := ledger.take("fsdp", "parallel.sharding"):
        ledger.settings["parallel.sharding"] = "zero2" if "shard_grad_op" in str(sharding) else "zero3"
        ledger.extend("parallel.offload", *(["weights", "optimizer"] * ("offload" in str(sharding))))


def _data(ledger: Ledger) -> None:
    ledger.limit_prompts("max_prompt_length")
    if (name := ledger.take("dataset_name", "data.train")) is None:
        return
    flags = ("dataset_config", "dataset_config_name", "dataset_configs")
    subsets = [subset for flag in flags for subset in as_list(ledger.take(flag, "data.train"))]
    if len(subsets) > 1:
        ledger.refuse("dataset_configs", "data.train takes one subset, and has the first")
    source = f"{name}:{subsets[0]}" if subsets else str(name)
    split = ledger.take("dataset_train_split", "data.train")
    ledger.settings["data.train"] = f"{source}@{split}" if split else source
    if ledger.get("eval_strategy", ledger.get("evaluation_strategy", "no")) != "no":
        ledger.settings["data.eval"] = f"{source}@{ledger.take('dataset_test_split', 'data.eval', 'test')}"
    ledger.dismiss("dataset_test_split", "eval_strategy is off")


def _objective(ledger: Ledger) -> None:
    ledger.choose("loss_type", "objective.name", shared.TRL_LOSSES)
    cispo = ledger.settings["objective.name"] == "cispo"
    # TRL scales and clips alike under every loss_type, where covey's names bring their papers' choices.
    ledger.settings["objective.advantage"] = "standardised"
    if not cispo:
        ledger.copy("epsilon", "objective.clip_low")
        ledger.copy("epsilon", "objective.clip_high")
    ledger.dismiss("epsilon", "CISPO has no lower bound")
    # For CISPO, TRL's epsilon_high is the bound itself and not its distance from 1.
    ledger.copy("epsilon_high", "objective.clip_high", lambda high: high - cispo)
    if ledger.get("importance_sampling_level") == "token":
        ledger.take("importance_sampling_level", "objective.loss")
    ledger.copy("top_k", "rollout.top_k", lambda k: max(k, 0))
    for name in ledger.pending("chat_template_kwargs.*"):
        ledger.copy(name, f"data.template_kwargs.{name.partition('.')[2]}")
    if ledger.get("use_vllm") and ledger.get("vllm_mode") == "server":
        ledger.notes.append("covey runs vLLM on the GPUs that train, so the server's GPUs are free for more processes.")


def _rewards(ledger: Ledger) -> None:
    names = as_list(ledger.take("reward_funcs", "rewards"))
    weights = as_list(ledger.take("reward_weights", "rewards")) or [1.0] * len(names)
    if len(weights) != len(names):
        ledger.refuse("reward_weights", "give reward_funcs too, with one weight for each")
        weights = [1.0] * len(names)
    if not names:
        ledger.notes.append("The launcher names no reward_funcs, so rewards are the recipe's. Check that they fit.")
        return
    known = REWARDS | {name: {"name": own} for name, own in ledger.rewards.items()}
    rewards = []
    for name, weight in zip(map(str, names), weights, strict=True):
        module, _, function = name.rpartition(".")
        if name in known:
            rewards.append(known[name] | {"weight": weight})
        elif module and (file := ledger.find(f"{module.replace('.', '/')}.py")):
            rewards.append({"name": f"{file}:{function}", "weight": weight})
        else:
            ledger.refuse(f"reward_funcs {name}", "add it to rewards as file.py:function; TRL's signature works")
    ledger.settings["rewards"] = rewards
