"""On-policy distillation, against stock models."""

import pytest
import torch

import covey
from covey.model.loading import load_tokenizer
from covey.model.network import Network
from covey.report.records import index_rollouts
from tests import tiny


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Deeper than the student."""
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), seed=1, num_hidden_layers=3)


@pytest.fixture
def settings(tiny_run, teacher):
    return tiny_run | {"teacher.name": str(teacher), "rewards": [], "reward_workers.count": 0}


@pytest.mark.parametrize("rewarded", [False, True])
def test_the_gradient_is_that_of_the_reverse_kl_beside_the_reward(settings, tiny_run, rewarded):
    changes = {"rewards": tiny_run["rewards"] * rewarded, "teacher.weight": 0.5, "rollout.temperature": 0.7}
    trainer, seen = tiny.make_trainer(settings, changes, recipe="distill"), []
    collect = trainer.collect
    trainer.collect = lambda: seen.extend(collect()) or seen
    metrics, [gradients] = tiny.step_gradients(trainer)

    student, teacher = tiny.make_model(), tiny.make_model(seed=1, num_hidden_layers=3)
    losses, kls = [], []
    for group in seen:
        for rollout, advantage in zip(group.rollouts, group.advantages, strict=True):
            own, other = (tiny.stock_logprobs(model, group.prompt, rollout, 0.7) for model in (student, teacher))
            kls.append((own - other).detach())
            losses.append(-(advantage - 0.5 * kls[-1]) * own)
    torch.cat(losses).mean().backward()

    assert any(any(group.advantages) for group in seen) == rewarded
    assert metrics["teacher_kl"] == pytest.approx(float(torch.cat(kls).mean()), abs=1e-4)
    for name, weight in student.named_parameters():
        [found] = [gradient for key, gradient in gradients.items() if key.endswith(f".{name}")]
        torch.testing.assert_close(found, weight.grad, atol=2e-5, rtol=1e-3)


def test_the_teacher_reads_each_prompt_once_a_group(settings, monkeypatch):
    trainer, read, embed = tiny.make_trainer(settings, "train.prompts_per_step=1", recipe="distill"), [], Network.embed
    [group] = trainer.collect()
    monkeypatch.setattr(Network, "embed", lambda network, pack: read.append(len(pack)) or embed(network, pack))

    trainer.parts.reference([group])

    assert read == [len(group.prompt.tokens) + sum(len(rollout.tokens) - 1 for rollout in group.rollouts)]


def test_a_run_without_rewards_nears_its_teacher_and_says_nothing_false(settings, tmp_path, cli):
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": f"Is {n} odd?", "answer": "1"} for n in range(40)])
    settings |= {"data.eval": str(held_out), "train.steps": 12, "train.lr": 1e-2, "rollout.group_size": 1}
    settings |= {"train.prompts_per_step": 12}

    run = covey.train("distill", settings)

    start, end = run.evals
    assert end["teacher_kl_high"] < start["teacher_kl_low"] < start["teacher_kl"] < start["teacher_kl_high"]
    assert (start["metric"], start["n"]) == ("math", 40)
    assert all((row["signal"], row["reward"]) == (1, None) and "no_signal" not in row for row in run.metrics)
    entries = index_rollouts(run.folder)
    assert not [name for entry in entries for name in entry.diagnoses if name.startswith("no_signal")]
    assert entries[0].read()["rollouts"][0]["reward"] is None
    status, out, err = cli("check", run.folder / "config.yaml", f"output.dir={tmp_path}/other")
    assert status == 0, out + err
    assert "8 of 8 groups carry signal" in out + err


def test_a_resume_is_exact_and_refuses_another_teacher(settings, tmp_path):
    settings["teacher.name"] = str(tiny.save_model(tmp_path / "teacher", seed=2))
    straight = covey.train("distill", settings, output=tmp_path / "straight")
    covey.train("distill", settings, "train.steps=1")
    assert tiny.untimed(covey.train("distill", settings).metrics) == tiny.untimed(straight.metrics)

    tiny.save_model(tmp_path / "teacher", seed=3)
    with pytest.raises(covey.UserError, match="companion model 1 differs"):
        covey.train("distill", settings, "train.steps=3")


def test_unusable_teachers_are_refused_before_any_model_loads(settings, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "other"))
    for change, message in [
        (f"teacher.name={tmp_path}/other", "teacher.name: .* another vocabulary .* '<think>'"),
        (f"teacher.name={tmp_path}/gone", "teacher.name: there is no folder"),
        ("teacher.name=null", "teacher.name: no teacher"),
        ("objective.kl_coef=0.1", "objective.kl_coef: the teacher is"),
    ]:
        with pytest.raises(covey.UserError, match=message):
            covey.train("distill", settings, change)
    assert not (tmp_path / "run").exists()


def test_vocabularies_are_compared_once_for_a_run_and_once_for_its_evaluation(settings, monkeypatch):
    read = []
    monkeypatch.setattr("covey.kit.load_tokenizer", lambda model: read.append(model.name) or load_tokenizer(model))
    sources = [{"source": settings["data.train"], "name": name} for name in "ab"]

    run = covey.train("distill", settings, {"data.train": sources, "train.steps": 1})
    covey.evaluate(run, data=settings["data.train"])

    assert read == [settings["model.name"], settings["teacher.name"]] * 2
