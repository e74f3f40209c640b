"""The hub is played by its own cache layout, read offline."""

import json

import huggingface_hub
import pytest
import torch

import covey
from covey.config.model import LoraConfig, ModelConfig
from covey.errors import UserError
from covey.model.identity import weight_digests
from covey.model.loading import load_model, load_tokenizer
from covey.model.origin import pin_revision
from tests import tiny

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points a repository's `main` at a commit, and returns that commit's folder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(name, commit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return repository / "snapshots" / commit

    return publish


def move_on(publish):
    folder = tiny.save_model(publish("lab/tiny", NEW), seed=1)
    (folder / "chat_template.jinja").write_text("changed")


def test_a_pinned_model_and_tokenizer_stay_when_the_hub_moves_on(publish, tiny_model):
    tiny.save_model(publish("lab/tiny", OLD))
    given = ModelConfig(name="lab/tiny", dtype="float32")
    pinned = pin_revision(given)
    move_on(publish)
    assert (pinned.revision, pin_revision(given).revision, pin_revision(given, pinned).revision) == (OLD, NEW, OLD)
    assert torch.equal(load_model(pinned, tiny.CPU).lm_head.weight, tiny.make_model().lm_head.weight)
    assert load_tokenizer(pinned).chat_template == tiny.CHAT_TEMPLATE
    assert weight_digests(pinned) == weight_digests(ModelConfig(name=str(tiny_model))) != weight_digests(given)


def test_an_adapter_keeps_to_its_bases_commit_even_from_the_hub(publish):
    tiny.save_model(publish("lab/tiny", OLD))
    config = pin_revision(ModelConfig(name="lab/tiny", dtype="float32", lora=LoraConfig()))
    folder = publish("lab/adapter", NEW)
    load_model(config, tiny.CPU).save_pretrained(folder)
    move_on(publish)
    assert json.loads((folder / "adapter_config.json").read_text())["revision"] == OLD
    for name in (str(folder), "lab/adapter"):
        model = load_model(pin_revision(ModelConfig(name=name, dtype="float32")), tiny.CPU)
        assert torch.equal(model.lm_head.weight, tiny.make_model().lm_head.weight)


def test_a_gated_model_is_refused_with_its_link_and_how_to_log_in(publish, monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"gated.*https://huggingface.co/lab/gated.*hf auth login"):
        load_tokenizer(ModelConfig(name="lab/gated"))


def test_an_adapter_from_the_hub_gets_the_rate_of_adapters(publish, tiny_run, cli):
    tiny.save_model(publish("lab/tiny", OLD))
    adapted = load_model(ModelConfig(name="lab/tiny", dtype="float32", lora=LoraConfig()), tiny.CPU)
    adapted.save_pretrained(publish("lab/adapter", NEW))
    del tiny_run["train.lr"]
    tiny_run |= {"model.name": "lab/adapter", "reward_workers.count": 0, "train.steps": 1}

    run = covey.train("grpo", tiny_run)
    whole = covey.train("grpo", tiny_run, "model.name=lab/tiny", output=run.folder.with_name("whole"))

    assert (run.metrics[0]["lr"], whole.metrics[0]["lr"]) == (1e-5, 1e-6)
    assert cli("check", "grpo", "--memory-only", *(f"{key}={value}" for key, value in tiny_run.items()))[0] == 0
    assert [row["lr"] for row in covey.train("grpo", tiny_run, "train.steps=2").metrics] == [1e-5] * 2
