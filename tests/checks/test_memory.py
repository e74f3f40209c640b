"""The memory estimate, against published parameter counts and the tensors of a real step."""

import shlex

import pytest
from transformers import AutoConfig, Qwen2Config

from covey.checks.memory import GIB, Device, check_memory, estimate
from covey.checks.shape import measure, measure_policy, measure_stage
from covey.recipe.base import Footprint
from covey.runs.catalogue import find_recipe
from covey.runs.settings import load_config
from tests import tiny
from tests.rewards.test_foreign import save_classifier

QWEN_7B = Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
WEIGHTS = 7_615_616_512


def settings(*overrides):
    return load_config("grpo", overrides)[1]


@pytest.fixture(scope="module")
def shape():
    return measure(settings().model, QWEN_7B)


def test_a_model_is_measured_without_its_weights(shape):
    adapted = measure(settings("model.lora.rank=16").model, QWEN_7B)

    assert (shape.weights, shape.trained, shape.cache) == (WEIGHTS, WEIGHTS, 2 * 28 * 4 * 128)
    assert shape.other_weights == 2 * 152064 * 3584 + 3584
    assert adapted.trained == 28 * 16 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))


@pytest.mark.parametrize("overrides", [[], ["model.dtype=bfloat16"], ["model.dtype=bfloat16", "model.lora.rank=2"]])
def test_weights_gradients_and_optimiser_match_a_real_trainers(tiny_run, overrides):
    trainer = tiny.make_trainer({**tiny_run, "train.method": "sft"}, *overrides)
    _, [gradients] = tiny.step_gradients(trainer)
    weights = {*trainer.stage.policy.parameters(), *trainer.stage.learner.weights.masters.values()}

    parts = estimate(trainer.config, AutoConfig.from_pretrained(tiny_run["model.name"])).phases["training"]

    assert parts["weights"] == sum(weight.nbytes for weight in weights)
    assert parts["gradients"] == sum(gradient.nbytes for gradient in gradients.values())
    assert parts["optimizer"] == sum(state.nbytes for state in trainer.optimizer.tensors().values() if state.dim())


@pytest.mark.parametrize(
    ("recipe", "overrides"), [("memgen", ["memory.trigger=null"]), ("care", ["rewards=[accuracy]"])]
)
def test_a_recipes_other_models_and_moving_average_are_counted(tiny_run, recipe, overrides):
    trainer = tiny.make_trainer(tiny_run, *overrides, recipe=recipe)
    config, stage = trainer.config, trainer.stage
    held = [*stage.policy.parameters(), *(t for hook in trainer.parts.hooks for t in hook.state_dict().values())]
    # The weaver's queries and projections are too small to count.
    own = [weight for name, weight in stage.policy.named_parameters() if "network." not in name]

    parts = estimate(config, measure_policy(config.model, find_recipe(config.recipe)[1].footprint(config))).phases[
        "training"
    ]

    def size(tensors):
        return sum(tensor.nbytes for tensor in tensors)

    assert parts["weights"] + parts["reference"] == size(held) - size(own)
    assert parts["gradients"] == size(stage.learner.weights.masters.values()) - size(own)


def test_every_rank_holds_one_whole_copy_of_each_reward_model(tiny_run, tmp_path):
    size = sum(weight.nbytes for weight in save_classifier(tmp_path / "critic", num_labels=1).parameters())
    critic = str(tmp_path / "critic")
    scored = {"eval.reward": critic, "data.eval": tiny_run["data.train"]}
    sharded = {"parallel.processes": 4, "parallel.sharding": "zero3", "parallel.offload": ["weights"]}

    def held(changes):
        config = settings(tiny_run, changes)
        return [
            parts["reward models"] for parts in estimate(config, measure_stage(config, Footprint())).phases.values()
        ]

    assert held({"rewards": [critic]}) == held(scored) == held(scored | sharded | {"rewards": [critic]}) == [size] * 2
    assert held({"rewards": ["math", critic], "train.method": "sft"}) == [0]


def test_a_teacher_is_sharded_and_reaches_no_sampler():
    def phases(frozen, *overrides):
        config = settings("parallel.processes=8", "parallel.sharding=zero2", *overrides)
        return estimate(config, measure_policy(config.model, Footprint(frozen=frozen), lambda _: QWEN_7B)).phases

    for overrides in ([], ["vllm.enabled=true", "vllm.memory_share=0.1"]):
        alone, taught = phases((), *overrides), phases((settings().model,), *overrides)
        for phase, parts in taught.items():
            changed = {name for name in parts if parts[name] != alone[phase][name]} - {"activations", "cache"}
            assert (changed, parts["frozen models"]) == ({"frozen models"}, 2 * WEIGHTS / 8)


def test_sharding_divides_the_state_but_not_the_samplers_copy(shape):
    layout = ["parallel.processes=8", "parallel.nodes=2", "parallel.sharding=zero3", "objective.kl_coef=0.1"]

    whole, hybrid = (estimate(settings(*layout, *more), shape) for more in ([], ["parallel.shard_size=8"]))
    offloaded = estimate(settings(*layout, "parallel.offload=[weights, reference]"), shape)

    state = ("weights", "gradients", "optimizer", "reference")
    assert [whole.phases["training"][name] * 16 / WEIGHTS for name in state] == [4, 4, 8, 2]
    assert [hybrid.phases["training"][name] * 8 / WEIGHTS for name in state] == [4, 4, 8, 2]
    assert whole.phases["sampling"]["sampler's weights"] == 2 * WEIGHTS
    assert offloaded.host == 18 * WEIGHTS / 16


def test_the_plain_path_pays_for_each_rollouts_prompt_and_for_eager_attention(shape):
    lengths = "train.prompts_per_step=1", "rollout.group_size=8", "rollout.max_new_tokens=128"
    fast = settings(*lengths, "model.gradient_checkpointing=false", "model.lora.rank=1")
    plain, eager = (fast.model.model_copy(update={"path": "plain", "attention": name}) for name in (None, "eager"))

    sizes = [estimate(fast, measure(model, QWEN_7B), prompt_tokens=1024).phases for model in (fast.model, plain, eager)]

    shared, copied, scored = (phases["training"]["activations"] for phases in sizes)
    assert copied / shared == 8 * (1024 + 128) / (1024 + 8 * 128)
    assert scored - copied == 8 * 1152**2 * 28 * 28 * 6
    assert sizes[1]["sampling"]["cache"] >= 8 * 1152 * 2 * shape.cache > sizes[0]["sampling"]["cache"]


def test_vllm_takes_its_share_or_what_its_weights_need(shape):
    def share(*overrides):
        config = settings("vllm.enabled=true", "parallel.processes=4", "vllm.memory_share=0.1", *overrides)
        return estimate(config, shape).phases["sampling"]["vLLM"]

    assert share() > 2 * WEIGHTS
    assert share("vllm.tensor_parallel=4") == 8 * GIB


@pytest.mark.parametrize("gib", [40, 80])
def test_the_suggested_layout_fits(shape, gib):
    finding = check_memory(settings(), shape, Device(gib * GIB))
    layout = shlex.split(finding.remedy.splitlines()[0].removeprefix("This fits: "))

    assert finding.level == "fault"
    assert f"needs {16 * WEIGHTS / GIB:.0f} GiB on its host" in finding.remedy
    assert check_memory(settings(*layout), shape, Device(gib * GIB)).level == "ok"
    assert "No layout fits" in check_memory(settings(), shape, Device(8 * GIB)).remedy


def test_the_command_needs_only_the_models_config(cli, tmp_path):
    QWEN_7B.save_pretrained(tmp_path)
    command = ["check", "grpo", f"model.name={tmp_path}", "--memory-only", "--gpu-memory", "80"]

    assert cli(*command)[0] == 1
    status, out, _ = cli(*command, "parallel.processes=8", "parallel.sharding=zero3")
    assert status == 0
    assert "each of 8 GPUs has 80 GiB" in out
