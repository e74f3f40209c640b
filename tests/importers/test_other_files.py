"""Each file imports as the method that it is, and settings that shape training are not lost."""

import pytest

import covey
from covey.errors import UserError
from covey.sampling import engine
from covey.training.optimizer import learning_rate
from tests import tiny

SHARED = "model_name_or_path: org/m\ndataset_name: org/d\n"
TRAINS = SHARED + "output_dir: out\nlearning_rate: 4.0e-5\nper_device_train_batch_size: 2\n"
VERL = "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=org/m "
EASYR1 = "python -m verl.trainer.main worker.actor.model.model_path=org/m "


@pytest.mark.parametrize(
    ("name", "text", "recipe"),
    [
        ("sft/config.yaml", TRAINS + "max_length: 512\n", "grpo"),
        ("a/config.yaml", TRAINS + "packing: false\n", "grpo"),
        ("a/vl_sft_config.yaml", TRAINS.replace("org/m", "org/m-VL") + "max_seq_length: 512\n", "vision-r1"),
        ("a/go.sh", "python train.py --stage sft --model_name_or_path m --per_device_train_batch_size 2", "grpo"),
        ("a/go.sh", "trl sft --model_name_or_path m --per_device_train_batch_size 2", "grpo"),
    ],
)
def test_sft_imports_as_sft(imported, tmp_path, name, text, recipe):
    (tmp_path / name).parent.mkdir()

    result = imported(text, name)

    config = result.config
    assert (config.recipe, config.train.method, config.train.prompts_per_step) == (recipe, "sft", 2)
    assert config.train.lr == (4e-5 if name.endswith("yaml") else 2e-5)
    assert ("never cuts" in result.unsupported) == ("_length" in text)


def test_imported_sft_trains_on_conversations(imported, tiny_model, tmp_path):
    turns = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "Two."}]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns}, {"messages": turns * 2}])
    result = imported(
        f"trl sft --model_name_or_path {tiny_model} --dataset_name {data} --per_device_train_batch_size 2"
    )

    metrics, groups = tiny.make_trainer({}, recipe=result.file).step()

    assert metrics["loss"] > 1
    assert sorted(sum(group.rollouts[0].trained) for group in groups) == [5, 10]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("demo.yaml", SHARED + "num_generations: 4\nreward_funcs: [accuracy]\nlow_reward_threshold: 0.2\n"),
        ("maths.yaml", SHARED + "num_generations: 4\npass_rate_max: 0.6\n"),
        ("config.yaml", TRAINS + "beta: 0.1\nmax_length: 512\n"),
        ("go.sh", "python math_eval.py --model_name_or_path m --output_dir o --temperature 0"),
        ("go.sh", "python grpo_eval.py --model_name_or_path m --num_generations 4"),
        ("go.sh", "python train.py --stage dpo --model_name_or_path m --output_dir o"),
    ],
)
def test_filtering_evaluation_and_other_methods_are_refused(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)

    status, out, message = cli("import", tmp_path / name)

    assert (status, out, "are not imported" in message) == (2, "", True)


def test_grpo_from_an_sft_model_is_grpo(imported):
    assert imported(TRAINS + "num_generations: 2\n", "from_sft.yaml").config.train.method == "rl"


def test_a_revision_is_kept_unless_it_is_the_default(imported):
    revisions = [imported(f"python grpo.py --model_revision {name}").config.model.revision for name in ("v2", "main")]
    assert revisions == ["v2", None]


@pytest.mark.parametrize(
    "script",
    [
        "python grpo.py --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{\"min_lr_rate\": 0.1}'",
        "python grpo.py --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{\"min_lr\": 1.0e-7}'",
        VERL + "actor_rollout_ref.actor.optim.warmup_style=cosine actor_rollout_ref.actor.optim.min_lr_ratio=0.1",
        EASYR1 + "worker.actor.optim.lr_scheduler_type=cosine worker.actor.optim.min_lr_ratio=0.1",
    ],
)
def test_the_cosine_schedule_keeps_its_floor(imported, script):
    result = imported(script)

    assert not result.unsupported
    rates = [learning_rate(result.config.train, step, 100) for step in (0, 50, 100)]
    assert rates == pytest.approx([1e-6, 5.5e-7, 1e-7], rel=1e-9, abs=0)


def test_verls_gspo_averages_by_sequence(imported):
    objective = imported(VERL + "actor_rollout_ref.actor.policy_loss.loss_mode=gspo").config.objective
    assert (objective.loss, objective.normaliser, objective.dual_clip) == ("sequence_clipped", "sequence", None)


def test_verls_tower_adapter_template_and_reward(imported):
    result = imported(
        VERL + "actor_rollout_ref.actor.freeze_vision_tower=True actor_rollout_ref.model.lora_adapter_path=org/a "
        "actor_rollout_ref.model.lora_rank=8 +data.apply_chat_template_kwargs.enable_thinking=False "
        "custom_reward_function.path=score.py actor_rollout_ref.rollout.val_kwargs.top_p=0.7"
    )

    config, model = result.config, result.config.model
    assert not result.unsupported
    assert (model.name, model.base, model.lora, config.media.freeze_vision) == ("org/a", "org/m", None, True)
    assert (config.data.template_kwargs, config.eval.top_p) == ({"enable_thinking": False}, 0.7)
    assert config.rewards[0].name == "score.py:compute_score"


@pytest.mark.parametrize(("given", "name"), [("own.py", "own.py:main"), ("math.py:mine", "math.py:mine")])
def test_an_easyr1_reward_of_ones_own_is_kept_with_its_options(imported, given, name):
    reward = f"worker.reward.reward_function={given} worker.reward.reward_function_kwargs.format_weight=0.2 "
    config = imported(EASYR1 + reward + "algorithm.online_filtering=true algorithm.filter_key=accuracy").config

    assert [(entry.name, entry.options) for entry in config.rewards] == [(name, {"format_weight": 0.2})]
    assert config.objective.keep_by == "accuracy"


@pytest.mark.parametrize(("more", "expected"), [("", "nf4"), ("--bnb_4bit_quant_type fp4", None)])
def test_trls_qlora_is_kept(imported, more, expected):
    result = imported(f"python grpo.py --model_name_or_path org/m --num_generations 8 --use_peft --load_in_4bit {more}")
    assert result.config.model.quantization == expected


def test_easyr1s_filter_is_kept(imported):
    on = EASYR1 + "algorithm.online_filtering=true "
    usual = imported(on).config.objective
    own = imported(on + "algorithm.filter_key=accuracy algorithm.filter_low=0.2 algorithm.filter_high=0.8")

    assert (usual.keep_between, usual.keep_by, usual.resample_rounds) == ((0.01, 0.99), None, 19)
    assert (own.config.objective.keep_between, own.config.objective.keep_by) == ((0.2, 0.8), "math")
    assert imported(EASYR1 + "algorithm.filter_low=0.2").config.objective.keep_between is None


def level(prompts, answer):
    """Every group has a spread. Its mean is a tenth of its answer."""
    return [int(gold) / 10 + (-1) ** place / 100 for place, gold in enumerate(answer)]


def test_only_groups_inside_the_bounds_are_trained_on(tiny_run, tmp_path, caplog):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": str(n)} for n in range(8)])
    settings = tiny_run | {"data.train": str(rows), "data.shuffle": False, "train.prompts_per_step": 2}
    settings |= {"rewards": [{"name": level, "weight": 5}], "reward_workers.count": 0, "train.minibatches": 2}

    def trainer(bounds, by="level", rounds=3):
        return tiny.make_trainer(
            settings, {"objective": {"keep_between": bounds, "keep_by": by, "resample_rounds": rounds}}
        )

    for made, drawn, kept in [(trainer([0.25, 0.65]), 6, "34"), (trainer([0.25, 0.65], None), 8, "1")]:
        groups = made.collect()
        assert (len(groups), "".join(g.prompt.row["answer"] for part in made.choose(groups) for g in part)) == (
            drawn,
            kept,
        )
    assert trainer([2, 3], rounds=0).step()[0]["grad_norm"] == 0
    assert "trains on none" in caplog.text
    with pytest.raises(UserError, match="Did you mean 'level'"):
        trainer([0, 1], "levle").collect()


def test_evaluation_has_a_top_p_of_its_own(imported, tiny_run, monkeypatch):
    config = imported(EASYR1 + "worker.rollout.top_p=0.9 worker.rollout.val_override_config.top_p=0.5").config
    seen, sample = [], engine.sample
    monkeypatch.setattr(engine, "sample", lambda *given: seen.append(given[2].top_p) or sample(*given))
    tops = {"rollout.top_p": config.rollout.top_p, "eval.top_p": config.eval.top_p, "eval.temperature": 1}

    covey.train(
        "grpo", tiny_run, tops, {"data.eval": tiny_run["data.train"], "train.steps": 1, "reward_workers.count": 0}
    )

    assert seen == [0.5, 0.9, 0.5]
