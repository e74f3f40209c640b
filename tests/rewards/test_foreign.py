"""Rewards that were written for other trainers, async ones, and reward models."""

import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from covey.code_digest import code_digest
from covey.errors import UserError
from tests import tiny
from tests.rewards.test_runner import score

CHAT = [{"role": "user", "content": "Q"}]


def test_trls_own_rewards_and_factories_load_by_module_and_by_file():
    trl = pytest.importorskip("trl")
    overlong = {"max_completion_len": 2, "soft_punish_cache": 2}
    entries = [
        "trl.rewards:think_format_reward",
        {"name": f"{trl.__path__[0]}/rewards/accuracy_rewards.py:accuracy_reward"},
        {"name": "trl.rewards:get_soft_overlong_punishment", "factory": True, "options": overlong, "label": "long"},
    ]
    texts = ["<think>\nHm.\n</think>\n\\boxed{4}", "\\boxed{5}"]
    [group] = score(entries, texts, content=CHAT, row={"answer": "$4$"}, count=0)
    assert group.rewards == {"think_format_reward": [1, 0], "accuracy_reward": [1, 0], "long": [-0.5, -0.5]}


def test_a_package_in_the_current_folder_runs_in_workers_and_its_edits_are_noticed(tmp_path, monkeypatch):
    (package := tmp_path / "their_repo").mkdir()
    (package / "__init__.py").touch()
    (package / "sizes.py").write_text("size = len\n")
    (package / "rewards.py").write_text(
        "from .sizes import size\n"
        "def get(scale): return lambda completions: [scale * size(c) for c in completions]\n"
        "def plain(completions): return get(1)(completions)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    made = {"name": "their_repo.rewards:get", "factory": True, "options": {"scale": 10}}

    assert score(["their_repo.rewards:plain", made], ["a", "bb"], count=1)[0].totals == [11, 22]
    before = code_digest("their_repo.rewards:plain")
    (package / "sizes.py").write_text("size = id\n")
    assert code_digest("their_repo.rewards:plain") != before
    with pytest.raises(UserError, match=r"there is no module their_repo\.gone"):
        score(["their_repo.gone:plain"], ["a"])
    with pytest.raises(UserError, match=r"the factory get fails with TypeError"):
        score([made | {"options": {}}], ["a"])


def easyr1(reward_input, format_weight=0.1):
    right = float(reward_input["response"] == reward_input["ground_truth"])
    return {"overall": right * reward_input["response_length"], "accuracy": right}


def easyr1_batch(reward_inputs, format_weight=0.1):
    return [easyr1(item) for item in reward_inputs]


def easyr1_earlier(predicts, ground_truths, format_weight=0.1):
    return [{"overall": a == b, "accuracy": a == b} for a, b in zip(predicts, ground_truths, strict=True)]


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    assert (data_sources, extra_infos, kwargs) == (["sums"] * 2, [{}] * 2, {})
    return [{"score": a == b, "accuracy": a == b} for a, b in zip(solution_strs, ground_truths, strict=True)]


@pytest.mark.parametrize("function", [easyr1, easyr1_batch, easyr1_earlier, verl_batch])
def test_easyr1s_and_verls_signatures(function):
    [group] = score([function], ["4", "5"], row={"answer": "4", "data_source": "sums"}, count=0)
    assert group.totals == [1, 0]
    assert [rollout.notes for rollout in group.rollouts] == [{"accuracy": 1}, {"accuracy": 0}]


@pytest.mark.parametrize(
    ("kind", "body"), [("sequential", "len(data['response'])"), ("batch", "[len(one['response']) for one in data]")]
)
def test_a_file_with_easyr1s_reward_type_names_its_parameter_freely(tmp_path, kind, body):
    (tmp_path / f"{kind}.py").write_text(f"REWARD_TYPE = {kind!r}\ndef main(data, **more):\n    return {body}\n")
    [group] = score([f"{tmp_path}/{kind}.py:main"], ["4", "567"], count=0)
    assert group.totals == [1, 3]


ASYNC = """
import asyncio
flying = peak = 0
async def most(solution_str):
    global flying, peak
    flying += 1
    peak = max(peak, flying)
    await asyncio.sleep(0.2)
    flying -= 1
    return peak

gate = asyncio.Semaphore(1)
async def queued(solution_str):
    async with gate:
        await asyncio.sleep(0.1)
    return len(asyncio.all_tasks())

async def faulty(solution_str):
    await asyncio.sleep(0.05)
    while solution_str == "blocks":
        pass
    return 1 / len(solution_str)
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "waiting.py").write_text(ASYNC)
    return path


@pytest.mark.parametrize(("workers", "expected"), [({}, 32), ({"count": 0}, 32), ({"concurrency": 10}, 10)])
def test_async_calls_overlap_across_the_step(file, workers, expected):
    groups = score([f"{file}:most"], *[list("abcd")] * 8, **workers)
    assert max(total for group in groups for total in group.totals) == expected


def test_calls_that_wait_for_their_own_limit_are_not_overdue(file):
    [group] = score([f"{file}:queued"], ["a"] * 15, timeout=1)
    assert sorted(group.totals)[1] > 1, "a call was run again alone"


def test_an_async_call_that_raises_or_blocks_costs_only_itself(file):
    [group] = score([f"{file}:faulty"], ["a", "", "blocks", "bb"], timeout=1)
    assert group.totals == [1, None, None, 0.5]
    assert "ZeroDivisionError" in group.failures[1]
    assert "gave no result" in group.failures[2]


def save_classifier(folder, **changes):
    config = tiny.make_model(pad_token_id=tiny.END, max_position_embeddings=80, **changes).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


def test_a_reward_model_gives_its_logit_for_the_conversation_whatever_the_batch(tmp_path):
    model, tokenizer = save_classifier(tmp_path / "critic", num_labels=1), tiny.make_tokenizer()

    def logit(reply):
        text = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": reply}], tokenize=False)
        with torch.no_grad():
            return float(model(**tokenizer(text, return_tensors="pt")).logits)

    [group] = score([str(tmp_path / "critic")], ["a", "a longer one", "a<|im_end|>", "x" * 80])

    expected = [logit("a"), logit("a longer one"), logit("a< |im_end|>")]
    assert group.rewards["critic"][:3] == pytest.approx(expected, abs=0.05 if torch.cuda.is_available() else 1e-4)
    assert "reads at most 80" in group.failures[3]


def test_a_model_without_a_trained_head_or_with_several_outputs_is_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"has no trained score\.weight"):
        score([str(tiny_model)], ["a"])
    save_classifier(tmp_path / "critic", id2label={0: "unsafe", 1: "safe"})
    with pytest.raises(UserError, match=r"set the option `output`.*safe, unsafe"):
        score([str(tmp_path / "critic")], ["a"])
    entries = [{"name": str(tmp_path / "critic"), "options": {"output": o}, "label": o} for o in ("safe", "unsafe")]
    [group] = score(entries, ["a"])
    assert group.rewards["safe"] != group.rewards["unsafe"]
