"""The real engine, which has its own environment: `make test-vllm`."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
import transformers as hf

import covey
from covey.errors import RunError, UserError
from covey.sampling.interventions import Intervention
from covey.vllm import server
from tests import tiny, tiny_vision

pytestmark = pytest.mark.skipif(not os.environ.get("COVEY_TEST_VLLM"), reason="run by make test-vllm")
with_a_tower = pytest.mark.skipif(not find_spec("torchvision"), reason="vLLM's models with a tower need torchvision")

SHAPE = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 512, "initializer_range": 0.08}
"""vLLM's kernels take only certain head sizes."""


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture
def settings(tiny_run, tmp_path, monkeypatch):
    for name, value in {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "1"}.items():
        monkeypatch.setenv(name, value)
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True, **SHAPE)
    vllm = {"enabled": True, "eager": True, "memory_share": 0.1}
    own = {"model.name": str(model), "rewards": [low_ids], "reward_workers.count": 0, "rollout.max_rows": 32}
    return {**tiny_run, **own, "vllm": vllm}


def test_a_run_learns_through_vllm_as_it_does_natively(settings, tmp_path):
    learning = ["train.steps=20", "train.lr=3e-3", "rollout.min_new_tokens=6", "rollout.temperature=0.8"]

    native = covey.train("grpo", settings, *learning, "vllm.enabled=false", f"output.dir={tmp_path}/native").metrics
    served = covey.train("grpo", settings, *learning).metrics

    print([round(rows[at]["reward"], 2) for rows in (native, served) for at in (0, -1)])
    assert served[0]["reward"] < 0.55
    assert min(served[-1]["reward"], native[-1]["reward"]) > 0.9
    assert max(row["logprob_gap"] for row in served) < 1e-3


def test_vllm_draws_and_stops_as_the_native_sampler_does_whatever_the_generation_config(settings):
    """The gap check cannot see these: a biased draw or a missed stop still reports true log-probabilities."""
    defaults = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 5.0, "max_new_tokens": 2}
    hf.GenerationConfig(eos_token_id=[tiny.END, tiny.STOP], **defaults).save_pretrained(settings["model.name"])
    trainer = tiny.make_trainer(settings, tiny.UNEVEN, "train.lr=1e-2")
    stage, prompts = trainer.stage, tiny.make_prompts(range(5, 25))

    [group] = stage.sampler.sample(prompts[:1], tiny.settings(group_size=1000, max_new_tokens=1, temperature=0.5))
    stock = hf.AutoModelForCausalLM.from_pretrained(settings["model.name"]).requires_grad_(False)
    logprobs = (stock(torch.tensor([prompts[0].tokens])).logits[0, -1] / 0.5).log_softmax(-1)
    drawn = logprobs[[rollout.tokens[0] for rollout in group.rollouts]]
    assert abs(drawn.mean() - logprobs.exp() @ logprobs) < 4 * drawn.std() / len(drawn) ** 0.5

    trainer.step()
    greedy = tiny.settings(group_size=1, temperature=0)
    native, served = (
        [(group.rollouts[0].tokens, group.rollouts[0].stop) for group in sampler.sample(prompts, greedy)]
        for sampler in (stage.policy, stage.sampler)
    )
    assert served == native
    assert {stop for _, stop in served} == {"stop", "length"}


class Steering(Intervention):
    """Forces tokens, waits, and starts a second segment."""

    def steer(self, rows):
        for row in rows:
            if row.length == 2:
                row.force([40, 41])
            elif row.length == 6 and not row.state:
                row.state["asked"] = True
                with ThreadPoolExecutor() as pool:
                    row.wait(pool.submit(int))
            elif row.length == 6 and not row.rollout.restarts:
                row.restart([50, 51, 52])


def test_adapters_and_forced_tokens_are_served_and_a_dropped_sync_is_caught(settings, monkeypatch):
    trainer = tiny.make_trainer(settings, "model.lora.rank=4", "train.lr=1e-2", "rollout.min_new_tokens=10")
    trainer.stage.policy.intervene(Steering())

    for _ in range(3):
        metrics, groups = trainer.step()
        assert metrics["logprob_gap"] < 1e-3
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        assert (rollout.tokens[2:4], rollout.tokens[6:9], rollout.restarts) == ([40, 41], [50, 51, 52], [6])
        assert sum(rollout.sampled) == 8

    monkeypatch.setattr(server.Server, "_load", lambda self, weights: None)
    with monkeypatch.context() as unchecked:
        unchecked.setattr(server, "mark_weights", lambda model: None)
        with pytest.raises(RunError, match="log-probabilities differ"):
            trainer.step()
    with pytest.raises(RunError, match="did not take the new weights"):
        trainer.step()


@with_a_tower
def test_pictures_are_served_as_the_trainers_own_features(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_vision._TEXT, "hidden_size", 64)
    monkeypatch.setitem(tiny_vision._TEXT, "max_position_embeddings", 512)
    rows = [row for row in tiny.read_jsonl(tiny_vision.write_mixed(tmp_path)) if "video" not in row]
    base = tiny_vision.settings("llava", tiny.write_jsonl(tmp_path / "pictures.jsonl", rows), vllm=settings["vllm"])
    trainer = tiny.make_trainer(base, "train.prompts_per_step=3", "rollout.max_rows=32", "train.lr=1e-2")
    trainer.stage.policy.intervene(Steering())

    gaps = [trainer.step()[0]["logprob_gap"] for _ in range(3)]

    assert max(gaps) < 1e-3


def test_two_sharded_ranks_share_one_engine(settings):
    layout = ["parallel.processes=2", "parallel.sharding=zero3", "vllm.tensor_parallel=2", "train.prompts_per_step=3"]
    reward = f"rewards=['{tiny.ROOT}/tests/rewards/tiny_rewards.py:letters']"

    metrics = covey.train("grpo", settings, *layout, reward, "train.lr=1e-2").metrics

    assert all(row["logprob_gap"] < 1e-3 and row["grad_norm"] > 0 for row in metrics)


@with_a_tower
def test_qwen3_5_trains_on_text_without_its_tower(settings, tmp_path):
    """In bfloat16, since vLLM's Gated DeltaNet takes no float32."""
    linear = {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
    linear |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text = {**tiny_vision._TEXT, **SHAPE, **linear, "vocab_size": tiny.VOCABULARY, "intermediate_size": 64}
    text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 128}
    model = hf.AutoModelForImageTextToText.from_config(hf.Qwen3_5Config(text_config=text, vision_config=vision))
    for part in (model, tiny.make_tokenizer()):
        part.save_pretrained(tmp_path / "qwen3.5")
    own = [f"model.name={tmp_path}/qwen3.5", "model.dtype=bfloat16", "train.lr=1e-2"]
    trainer = tiny.make_trainer(settings, *own, "vllm.engine_kwargs.max_model_len=300")

    assert max(trainer.step()[0]["logprob_gap"] for _ in range(3)) < 0.03
    assert trainer.stage.sampler.server.context_length == 300


def test_an_engine_option_that_vllm_lacks_is_named(settings):
    with pytest.raises(UserError, match=r"vllm\.engine_kwargs: .*no_such_option"):
        covey.train("grpo", settings, "vllm.engine_kwargs.no_such_option=1")
