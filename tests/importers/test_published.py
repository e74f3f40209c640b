"""The five methods' own launchers: their values, and a step of training from each."""

import pytest

import covey
from covey.recipes.maxact.sentences import sentences
from tests import tiny, tiny_vision

LAUNCHERS = tiny.SHARED / "launchers"
pytestmark = pytest.mark.skipif(not LAUNCHERS.is_dir(), reason="The published launchers are not beside this project")


@pytest.fixture
def published(imported):
    def run(name, **environment):
        result = imported(LAUNCHERS / name, **environment)
        assert not result.unsupported
        return result

    return run


def train_a_step(result, model, data, **sizes):
    """Overrides the model, the data, sizes and the number of processes, and nothing else."""
    small = {"train.steps": 1, "train.prompts_per_step": 2, "rollout.max_new_tokens": 20, "parallel.processes": 1}
    run = covey.train(result.file, {"model.name": str(model), "data.train": str(data), "data.eval": None}, small, sizes)
    row = run.metrics[-1]
    assert row["sampled_tokens"] > 0
    assert row["logprob_gap"] < 0.15
    assert run.final.is_dir()
    return row


def test_care(published, tmp_path):
    paths = {"PROJECT_ROOT": "/project", "SEED_BENCH_R1_DATA_ROOT": "/bench", "OUTPUT_DIR": str(tmp_path / "run")}
    result = published("care.sh", RUN_NAME="mine", **paths)

    config, care = result.config, result.config.care
    assert (config.recipe, config.train.prompts_per_step, config.rollout.group_size) == ("care", 4, 8)
    assert (care.consistency_margin, care.bonus_coefficient, care.confidence_upper_bound) == (0.01, 0.5, 0.95)
    assert (care.ref_ema_decay, care.ref_ema_update_every, care.len_control) == (0.995, 10, False)
    assert (config.rollout.max_new_tokens, config.rollout.top_p, config.rollout.top_k) == (768, 0.95, 50)
    assert (config.train.schedule, config.train.max_grad_norm, config.objective.kl_coef) == ("cosine", 5, 0)
    assert (config.parallel.processes, config.parallel.sharding, config.output.weights_only) == (4, "zero3", True)
    assert config.model.name == "/project/ckpt/Qwen2.5-VL-7B-Instruct"
    assert config.data.train == "/bench/annotations/training_6k.jsonl"
    assert config.report.run_name == "mine"  # The script names one only inside a comment.

    tiny_vision.picture(0).save(tmp_path / "0.png")
    rows = [{"prompt": "Which?", "answer": "A", "images": ["0.png"], "problem_type": "multiple choice"}] * 2
    train_a_step(result, tiny_vision.model_folder("qwen2_5_vl"), tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


def test_vision_r1(published, tmp_path, offline_wandb):
    result = published("vision-r1.sh", ARNOLD_WORKER_GPU="8", ARNOLD_WORKER_NUM="2")

    config = result.config
    assert (config.recipe, config.model.name, config.model.attention) == ("vision-r1", "rhymes-ai/Aria", "eager")
    assert (config.parallel.processes, config.parallel.nodes, config.parallel.sharding) == (8, 2, "zero3")
    assert (config.train.prompts_per_step, config.rollout.group_size, config.rollout.max_new_tokens) == (16, 8, 256)
    assert (config.objective.kl_coef, config.data.max_prompt_tokens, config.output.keep) == (0.04, 8192, 8)
    assert (config.report.trackers, config.report.project) == (["wandb"], "vision-reasoning")
    assert "PLACEHOLDER" not in result.text + result.notes

    tiny_vision.picture(0).save(tmp_path / "0.png")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "How many?", "solution": "1", "image": "0.png"}] * 2)
    train_a_step(result, tiny_vision.model_folder("aria"), data, **{"parallel.nodes": 1})


def test_budget(published, tiny_model, tmp_path):
    pasted, result = published("budget-pasted-table.txt"), published("budget.yaml")

    assert (pasted.text, pasted.notes) == (result.text, result.notes)
    config, objective = result.config, result.config.objective
    assert (config.recipe, config.rewards[0].name) == ("budget", "reason_with_in_limit")
    assert (config.train.prompts_per_step, config.rollout.group_size, config.train.minibatches) == (256, 5, 2)
    assert (objective.kl_coef, objective.kl_estimator, objective.kl_in) == (0.01, "low_var_kl", "loss")
    assert (objective.clip_high, objective.dual_clip, config.rollout.top_p, config.train.epochs) == (0.3, 3, 0.9, 8)
    assert (config.rollout.temperature, config.eval.temperature, config.rollout.max_new_tokens) == (1, 0, 10_000)
    assert (config.parallel.processes, config.parallel.offload) == (4, ["weights", "optimizer", "reference"])
    assert (config.vllm.tensor_parallel, config.vllm.memory_share) == (2, 0.8)

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in (1, 2)])
    train_a_step(result, tiny_model, data)


def test_memgen(published, tiny_model, tmp_path):
    result = published("memgen.sh")

    [config] = result.config.by_stage().values()
    memory = config.memory
    assert (config.model.name, memory.weaver.name) == ("Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct")
    assert (memory.trigger, memory.prompt_latents, memory.inference_latents, memory.max_insertions) == (None, 8, 8, 5)
    assert (config.train.method, config.objective.name, config.task.name) == ("rl", "bnpo", "gsm8k")
    assert (config.train.prompts_per_step, config.rollout.group_size, config.rollout.max_new_tokens) == (8, 8, 512)
    assert (config.parallel.processes, config.parallel.sharding) == (8, "zero2")
    assert "gsm8k.yaml is not here" in result.notes

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(10)])
    train_a_step(result, tiny_model, data, **{"memory.weaver.name": str(tiny_model)})


def test_maxact(published, tiny_model, tmp_path, offline_wandb):
    result = published("maxact.sbatch", MAXACT_DATA="corpus.jsonl")

    config, slurm = result.config.by_stage()["rl"], result.config.slurm
    assert (slurm.job_name, slurm.partition, slurm.qos, slurm.time) == ("mxf_rl_drgrpo", "general", "high", "48:00:00")
    assert (slurm.gpus, slurm.cpus, slurm.memory, slurm.options) == (8, 8, "256G", {"no-requeue": True})
    assert (config.parallel.processes, config.vllm.enabled, config.objective.name) == (8, False, "dr_grpo")
    assert (config.train.prompts_per_step, config.rollout.group_size, config.rollout.sync_every) == (256, 8, 10)
    assert "native sampler" in result.notes

    data = tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in sentences(60)])
    # The tiny model has two layers and a vocabulary of bytes.
    fitted = {"read_layer": 1, "inject_layer": 0, "marker": "?", "eval": {"random": 0}}
    bank = {"clusters": 0, "activations": 20, "held_out": 4, "target_tokens": [3, 5]}
    assert train_a_step(result, tiny_model, data, maxact=fitted | {"bank": bank})["stage"] == "rl"
