"""QLoRA, against a plain model that holds the values of the 4-bit weights."""

import shutil

import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import covey
from covey.checks.memory import estimate
from covey.checks.shape import load_model_config
from covey.runs.export import export_model
from covey.runs.restore import find_saved
from covey.runs.settings import load_config, load_run
from covey.training.activations import plan_checkpointing, values_per_position
from tests import tiny

NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "qwen2", hidden_size=64, intermediate_size=128)


@pytest.fixture
def qlora(tiny_run, base):
    return tiny_run | {
        "model.name": str(base),
        "model.quantization": "nf4",
        "model.lora.rank": 4,
        "reward_workers.count": 0,
    }


def rounded(base):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.data = weight.data.bfloat16().float()
        if name.endswith("proj.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    return model


@pytest.mark.parametrize("share", [1, 0], ids=["unpacked for decoding", "decoded in 4 bits"])
def test_a_step_equals_that_of_lora_on_the_rounded_weights(share, qlora, base, tmp_path, monkeypatch):
    monkeypatch.setattr("covey.sampling.prepack._MERGED_SHARE", share)
    rounded(base).save_pretrained(shutil.copytree(base, tmp_path / "rounded"))
    trainer = tiny.make_trainer(qlora)
    plain = tiny.make_trainer(qlora, {"model.name": str(tmp_path / "rounded"), "model.quantization": None})
    for own, other in zip(*(t.stage.learner.weights.masters.values() for t in (trainer, plain)), strict=True):
        other.data.copy_(own.data.normal_(std=0.05))

    (metrics, [gradients]), (expected, [wanted]) = map(tiny.step_gradients, (trainer, plain))

    assert trainer.stage.policy.network.fast and metrics["logprob_gap"] < 1e-4
    assert metrics["reward"] == expected["reward"] and metrics["grad_norm"] > 0
    assert metrics["weight_change"] == pytest.approx(expected["weight_change"], rel=0.02)
    torch.testing.assert_close(gradients, wanted, atol=1e-5, rtol=1e-3)


def test_the_frozen_layers_take_what_the_estimate_says(qlora):
    network = tiny.make_trainer(qlora, "model.dtype=bfloat16").stage.policy.network
    layers = [m for name, m in network.named_modules() if name.endswith("base_layer")]
    held = sum(layer.weight.nbytes + layer.weight.quant_state.absmax.nbytes for layer in layers)
    whole = sum(2 * layer.in_features * layer.out_features for layer in layers)

    def weights(*changes):
        config = load_config("grpo", [qlora, "model.dtype=bfloat16", *changes])[1]
        return estimate(config, load_model_config(config.model)).phases["training"]["weights"]

    assert len(layers) == 14 and held / whole == 9 / 32
    assert weights("model.quantization=null") - weights() == whole - held


def test_it_resumes_exactly_and_exports_what_it_trained(qlora, base, tmp_path):
    qlora |= {"objective.kl_coef": 0.1, "train.lr": 0.02}
    straight = covey.train("grpo", qlora, output=tmp_path / "straight")
    covey.train("grpo", qlora, "train.steps=1")
    with pytest.raises(covey.UserError, match=r"model\.quantization: was 'nf4'"):
        covey.train("grpo", qlora, "model.quantization=null")
    resumed = covey.train("grpo", qlora)

    one, other = (load_file(result.final / "adapter_model.safetensors") for result in (straight, resumed))
    assert all(torch.equal(one[name], other[name]) for name in one) and resumed.metrics[1]["kl"] > 0
    merged = export_model(resumed.folder, None, False)
    expected = peft.PeftModel.from_pretrained(rounded(base), resumed.final).merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged).state_dict(), expected.state_dict())
    assert find_saved(shutil.copytree(resumed.final, tmp_path / "away")).config.model.quantization == "nf4"
    assert find_saved(merged).config.model.quantization is None


def test_a_model_that_was_loaded_or_stored_in_4_bits_trains(qlora, base, tmp_path):
    del qlora["model.name"], qlora["model.quantization"]
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=NF4, dtype=torch.bfloat16)
    model.save_pretrained(stored := shutil.copytree(base, tmp_path / "stored"))

    own = load_run(covey.train("grpo", qlora, "train.steps=1", model=model).folder)[1].model
    assert (own.name, own.quantization) == (str(base), "nf4")

    with pytest.raises(covey.UserError, match="stored in 4 bits"):
        covey.train("grpo", qlora, model=stored, output=tmp_path / "other")
    result = covey.train("grpo", qlora, "model.quantization=nf4", model=stored, output=tmp_path / "other")
    assert result.metrics[-1]["logprob_gap"] < 1e-4 and export_model(result.folder, None, False).is_dir()

    model.model.layers[0].mlp.up_proj.weight.data[0] += 1
    with pytest.raises(covey.UserError, match="quantised model is no longer"):
        covey.train("grpo", qlora, model=model, output=tmp_path / "changed")


@pytest.mark.parametrize(
    ("setting", "message"),
    [("model.lora=null", "Add adapters"), ("parallel.sharding=zero3", "sharded"), ("vllm.enabled=true", "vLLM would")],
)
def test_what_cannot_work_is_refused_before_anything_is_written(setting, message, qlora, tmp_path):
    with pytest.raises(covey.UserError, match=message):
        covey.train("grpo", qlora, setting)
    assert not (tmp_path / "run").exists()


def test_routed_experts_are_refused(qlora, tmp_path):
    tiny.build_model("mixtral", {"intermediate_size": 16, "num_key_value_heads": 2}).save_pretrained(tmp_path / "moe")
    tiny.make_tokenizer().save_pretrained(tmp_path / "moe")
    with pytest.raises(covey.UserError, match="routed experts"):
        covey.train("grpo", qlora, model=tmp_path / "moe")


def test_checkpointing_is_planned_from_the_bytes_that_4_bit_weights_take(qlora, monkeypatch):
    trainer, memory = tiny.make_trainer(qlora), 10**7
    policy = trainer.stage.policy
    monkeypatch.setattr("covey.training.activations.memory_bytes", lambda device: memory)

    plan_checkpointing(policy, trainer.config, tiny.CPU, torch.float32, 1)

    held = sum(weight.nbytes * (5 if weight.requires_grad else 1) for weight in policy.parameters())
    held += sum(weight.quant_state.absmax.nbytes for weight in policy.parameters() if hasattr(weight, "quant_state"))
    position = 4 * len(policy.network.layers) * values_per_position(policy.network.config, fast=True)
    assert policy.network.checkpoint_above == pytest.approx((0.7 * memory - held) / position)
