import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import covey
from covey.errors import RunError, UserError
from covey.runs.export import export_model
from covey.runs.restore import find_saved, open_policy
from covey.training.trainer import Trainer
from tests import tiny, tiny_vision
from tests.model.test_adapters import TOKENS, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def train(tiny_run):
    def train(*overrides, recipe="grpo", **settings):
        quick = {"train.steps": 1, "train.lr": 0.03, "reward_workers.count": 0}
        return covey.train(recipe, tiny_run | quick, *overrides, **settings).folder

    return train


def sampled(source, prompt="a", *overrides):
    [group] = covey.generate(source, [prompt], "model.dtype=float32", *overrides)
    return group.prompt.tokens, group.rollouts[0].tokens


@pytest.mark.parametrize("targets", ["[lm_head]", "[embed_tokens]", "[embed_tokens,lm_head,q_proj]"])
def test_an_adapter_on_a_tied_matrix_is_merged_into_its_own_end(train, tmp_path, targets):
    base = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    run = train(f"model.name={base}", f"model.lora.targets={targets}")
    merged = AutoModelForCausalLM.from_pretrained(export_model(run, None, False))(TOKENS).logits
    torch.testing.assert_close(merged, logits(open_policy(run)[2]), atol=1e-4, rtol=0)
    assert (merged - AutoModelForCausalLM.from_pretrained(base)(TOKENS).logits).abs().max() > 0.1


@pytest.mark.parametrize("fault", ["merging", "saving"])
def test_an_export_that_differs_from_the_run_is_not_left(train, monkeypatch, fault):
    run = train("model.lora.rank=2")
    if fault == "merging":
        monkeypatch.setattr("covey.model.adapters.merge", lambda model: model.unload())
    else:
        monkeypatch.setattr("covey.policy.base.Policy.save", lambda _, folder: tiny.save_model(folder))
    with pytest.raises(RunError, match="Nothing was exported"):
        export_model(run, None, False)
    assert not list(run.glob("*merged*"))


def test_an_export_in_bfloat16_is_the_rounded_model(train):
    run = train()
    saved, final = (AutoModelForCausalLM.from_pretrained(f) for f in (export_model(run, None, True), run / "final"))
    torch.testing.assert_close(saved.lm_head.weight, final.lm_head.weight.bfloat16(), atol=0, rtol=0)


def test_a_run_whose_tool_and_reward_were_python_functions_exports(train):
    run = train(turns={"tool": lambda text: None}, rewards=[lambda completions, **_: list(map(len, completions))])
    assert (export_model(run, None, False) / "model.safetensors").exists()


def test_a_run_whose_tool_file_is_gone_exports(train, tmp_path):
    (file := tmp_path / "tool.py").write_text("def tool(text):\n    return None\n")
    run = train(f"turns.tool={file}:tool")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("tool.py", "gone.py"))
    assert (export_model(run, None, False) / "model.safetensors").exists()


@pytest.mark.parametrize("lora", ["model.lora=null", "model.lora.rank=2"])
def test_a_budget_model_keeps_its_control_tokens_away_from_its_run(train, tmp_path, lora):
    budget = {"budget": {"tokens": 8, "interval": 4, "interval_up_to": 8, "note": "({budget})"}}
    run = train(lora, budget, "data.system_prompt=Costs $${HOME}.", "rollout.max_new_tokens=24", recipe="budget")
    expected = sampled(run)
    assert max(expected[1]) >= tiny.VOCABULARY
    assert sampled(export_model(run, tmp_path / "out", False)) == expected
    assert sampled(shutil.copytree(run / "final", tmp_path / "copy")) == expected
    assert sampled(tmp_path / "out", "a", "recipe=grpo")[0] != expected[0]


def test_a_vision_model_sees_its_pictures_away_from_its_run(tmp_path):
    changes = {"train.steps": 1, "media.max_pixels": 56 * 56, "vision_r1.instruction": "Count."}
    run = covey.train(
        "vision-r1", tiny_vision.settings("qwen2_vl", tiny_vision.write_mixed(tmp_path), **changes)
    ).folder
    row = {"prompt": "How many?", "image": str(tmp_path / "3.png")}
    assert sampled(export_model(run, tmp_path / "out", False), row) == sampled(run, row)


def test_a_memory_opens_away_from_its_run_once_its_reasoner_is_named(train, tiny_model, tmp_path):
    run = train("memory.prompt_latents=3", "memory.weaver.lora.rank=2", "stages=null", recipe="memgen")
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    with pytest.raises(UserError, match=r"model\.name: .*may not name your files"):
        sampled(copy)
    assert sampled(copy, "a", f"model.name={tiny_model}") == sampled(run)


def test_a_saved_model_keeps_a_variables_name_and_not_its_value(train, tmp_path, monkeypatch):
    monkeypatch.setenv("BRIEFING", "a private briefing")
    folder = export_model(train("data.system_prompt=${BRIEFING}"), tmp_path / "out", False)
    assert json.loads((folder / "covey.json").read_text())["settings"]["data.system_prompt"] == "${BRIEFING}"
    assert find_saved(folder, ["data.system_prompt=${BRIEFING}"]).config.data.system_prompt == "a private briefing"


@pytest.fixture
def downloaded(tiny_model, tmp_path):
    def downloaded(recipe="grpo", **settings):
        folder = shutil.copytree(tiny_model, tmp_path / "downloaded")
        (folder / "covey.json").write_text(json.dumps({"recipe": recipe, "settings": settings}))
        return folder

    return downloaded


def test_a_downloaded_model_cannot_run_code(downloaded, tmp_path):
    (file := tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    folder = downloaded(f"{file}:Own")
    (folder / "config.yaml").write_text(f"version: 1\nrecipe: {file}:Own\n")
    (folder / "metrics.jsonl").touch()
    with pytest.raises(UserError, match=r"not one of covey's recipes.*recipe=grpo"):
        find_saved(folder)
    assert find_saved(folder, ["recipe=grpo"]).config.recipe == "grpo"


def test_a_downloaded_model_sets_nothing_beyond_its_recipes_list(downloaded, tmp_path):
    code = {"turns.tool": "own.py:f", "rewards": ["own.py:f"], "model.trust_remote_code": True}
    paths = dict.fromkeys(["data.eval", "media.root", "output.dir", "memory.start_from"], str(tmp_path))
    nested = {"model": {"trust_remote_code": True}, "code.allow_unsandboxed": True, "memory.trigger": {"name": "/"}}
    folder = downloaded("memgen", **code, **paths, **nested, **{"memory.prompt_latents": 3})
    config = find_saved(folder, ["output.dir=out"]).config
    (folder / "covey.json").unlink()
    assert (
        config.model_dump()
        == find_saved(folder, ["output.dir=out", "recipe=memgen", "memory.prompt_latents=3"]).config.model_dump()
    )


@pytest.mark.parametrize(
    "settings", [{"data.system_prompt": "\n${HOME}"}, {"data.template_kwargs": {"a": ["${HOME}"]}}]
)
def test_a_downloaded_model_cannot_read_the_environment(downloaded, settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))}: .*environment variables"):
        find_saved(downloaded(**settings))


@pytest.mark.parametrize("opened", ["run", "checkpoint", "copy"])
def test_an_adapter_whose_base_has_changed_is_refused_until_that_is_accepted(train, tmp_path, opened):
    base = tiny.save_model(tmp_path / "base")
    run = train(f"model.name={base}", "model.lora.rank=2")
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    source = {"run": run, "checkpoint": next(run.glob("checkpoints/stage*")), "copy": copy}[opened]
    tiny.save_model(base, seed=1)
    for command in (open_policy, lambda source: export_model(source, None, False)):
        with pytest.raises(UserError, match=r"base model .*other weights.*output.accept_changes=\[model\]"):
            command(source)
    merged = export_model(source, None, False, ["output.accept_changes=[model]"])
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(merged).lm_head.weight, tiny.make_model(seed=1).lm_head.weight
    )


def test_an_adapters_base_may_move_and_a_whole_model_needs_none(train, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    whole = train(f"model.name={base}", f"output.dir={tmp_path / 'whole'}")
    adapted = train(f"model.name={base}", "model.lora.rank=2")
    expected = sampled(whole), sampled(adapted)
    moved = base.rename(tmp_path / "moved")
    assert (sampled(whole), sampled(adapted, "a", f"model.name={moved}")) == expected


def test_a_run_with_an_unfinished_added_stage_opens_its_newest_checkpoint(train, monkeypatch):
    run = train("stages={first: {}}")
    assert find_saved(run).weights == run / "final"
    steps, step = [], Trainer.step

    def fail_later(*arguments):
        if steps:
            raise RunError("The judge is down.")
        steps.append(step(*arguments))
        return steps[0]

    monkeypatch.setattr(Trainer, "step", fail_later)
    with pytest.raises(RunError):
        train("stages={first: {}, second: {train: {steps: 3}}}", "output.save_every=1")
    assert find_saved(run).weights == run / "checkpoints/stage1-step000002"


def test_a_run_folder_may_be_called_final(tiny_run, tmp_path):
    run = covey.train("grpo", tiny_run, "reward_workers.count=0", "train.steps=1", output=tmp_path / "final")

    for source in (run.folder, run.final):
        assert (find_saved(source).run, find_saved(source).weights) == (run.folder, run.final)
