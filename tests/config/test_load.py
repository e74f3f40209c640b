import time

import pytest
import yaml
from hypothesis import example, given, settings, strategies as st

from covey import Config, UserError
from covey.config.problems import keys
from covey.config.stored import dump_config
from covey.config.text import parse_yaml
from covey.runs.settings import load_config

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def load(*overrides):
    return load_config("grpo", overrides)[1]


def load_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "config.yaml", overrides)[1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "train.stpes: unknown setting. Did you mean 'train.steps'?"),
        ("trian.steps=3", "Did you mean 'train.steps'?"),
        ("train.group_size=3", "Did you mean 'rollout.group_size'?"),
        ("lr=1", "Did you mean 'train.lr'?"),
        ("model.lora.rnak=2", "Did you mean 'model.lora.rank'?"),
        ("train.steps=many", "train.steps: input should be a valid integer"),
        ("train.steps=true", "train.steps: "),
        ("train.lr=-1", "train.lr: input should be greater than or equal to 0"),
        ("train.lr=nan", "train.lr: input should be a finite number"),
        ("model.dtype=bfloat61", "Did you mean 'bfloat16'?"),
        ("model=gpt2", "such as model.name"),
        ("rollout.min_new_tokens=9999", "min_new_tokens (9999) exceeds max_new_tokens (4096)"),
        ("stages.a.train.lrr=1", "stages.a.train.lrr: unknown setting"),
        ("stages.a.model.name=x", "holds for the whole run"),
        ("train.steps", "Write key=value"),
        ("rewards=[math", "rewards, line 1: not valid YAML"),
        ("data.train=${COVEY_NO_SUCH}", "data.train: the environment variable COVEY_NO_SUCH is not set"),
        ("recipe=grop", "Did you mean 'grpo'?"),
        ("version=2", "Upgrade covey"),
    ],
)
def test_a_mistake_is_named_with_its_mend(override, message):
    with pytest.raises(UserError) as refusal:
        load(override)
    assert message in str(refusal.value)


def test_overrides_beat_the_file_which_beats_the_preset(tmp_path):
    preset = load_config("grpo/demo")[1].rollout.max_new_tokens
    assert preset != load_config("grpo")[1].rollout.max_new_tokens
    config = load_text(tmp_path, "recipe: grpo/demo\ntrain.seed: 4\ntrain:\n  lr: 3e-6\n", "train.seed=5")
    assert (config.rollout.max_new_tokens, config.train.lr, config.train.seed) == (preset, 3e-6, 5)


def test_values_are_read_as_people_mean_them(tmp_path):
    config = load_text(
        tmp_path, "data:\n  answer_key: 007\n  prompt_key: no\nrollout:\n", "data.system_prompt=Say: a #b"
    )
    assert (config.data.answer_key, config.data.prompt_key, config.data.system_prompt) == ("007", "no", "Say: a #b")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert load_text(tmp_path, "data:\r\n  system_prompt: café\r\n", encoding="utf-8-sig").data.system_prompt == "café"


@pytest.mark.parametrize("rewards", ["[{math: 2}]", "[{name: math, weight: 2}]", "{math: 2}"])
def test_rewards_may_be_weighted_in_several_ways(rewards):
    assert [(entry.name, entry.weight) for entry in load(f"rewards={rewards}").rewards] == [("math", 2)]


def test_one_reward_needs_no_brackets():
    assert [entry.name for entry in load("rewards=format").rewards] == ["format"]


def test_a_later_top_level_key_replaces_earlier_stage_values(tmp_path):
    text = "stages:\n  a: {train: {epochs: 2, lr: 0.5}}\n  b: {train: {steps: 9}}\n  c: {}\n"
    stages = load_text(tmp_path, text, "train.steps=1", "stages.b.train.steps=3", "stages.c=null").by_stage()
    summary = {name: (stage.train.steps, stage.train.epochs, stage.train.lr) for name, stage in stages.items()}
    assert summary == {"a": (1, None, 0.5), "b": (3, None, 1e-6)}


def test_a_stored_config_reads_back_the_same(tmp_path):
    stages = {"a": {"train": {"epochs": 2, "method": "sft"}}, "b": {"rewards": [{"math": 2}]}}
    config = load({"train.steps": 3, "stages": stages, "model.lora.rank": 4})
    assert load_text(tmp_path, dump_config(config)).by_stage() == config.by_stage()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)), "aliases"),
        ("a: &a [*a]", "nested more than 32"),
        ("a: " + "[" * 50_000, "nested more than 32"),
        ("# padding\n" * 200_000, "at most 1,048,576 bytes"),
        ("train:\n  lr: 1\ntrain:\n  seed: 2\n", "line 3: 'train' is set twice"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("```yaml\ntrain.lr: 1\n```\n", "Line 1 is a Markdown fence"),
        ("train:\n\tlr: 1\n", "Line 2 is indented with a tab"),
        ("recipe:\xa0grpo\ntrain:\n  lr: 1\n", "Line 1 has a no-break space"),
        ("- a\n- b\n", "expected settings"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreasonable_file_is_refused_quickly(text, message, tmp_path):
    began = time.process_time()
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text)
    assert time.process_time() - began < 3


@seeded
@given(st.text() | st.text("${}A1e-.:# \n'"))
@example("\x85")
@example("$${A} ${A}")
def test_any_text_survives_being_stored(text):
    config = load().model_copy(update={"data": load().data.model_copy(update={"system_prompt": text})})
    stored = dump_config(config)
    assert load(parse_yaml(stored, "stored")).data.system_prompt == text
    assert "$" in text or yaml.safe_load(stored)["data"]["system_prompt"] == text


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@settings(seeded, max_examples=400)
@given(st.sampled_from(sorted(keys(Config))), values, st.text(":[]{},&*!|>'\"-1e.a \n\0", max_size=12), st.booleans())
def test_any_setting_is_accepted_and_storable_or_refused_with_a_message(key, value, text, as_text):
    try:
        config = load(f"{key}={text}" if as_text else {key: value})
    except UserError as refusal:
        assert str(refusal)
    else:
        assert load(parse_yaml(dump_config(config), "stored")).by_stage() == config.by_stage()


def test_a_stored_config_keeps_a_length_limit_that_was_once_the_default(tmp_path):
    (tmp_path / "config.yaml").write_text(dump_config(load_config("grpo", ["rollout.max_new_tokens=256"])[1]))

    assert [load_config(source)[1].rollout.max_new_tokens for source in (tmp_path / "config.yaml", "grpo")] == [
        256,
        4096,
    ]
