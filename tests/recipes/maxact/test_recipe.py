"""Whole runs, their evaluation, and `covey generate`."""

import io
import json
from itertools import permutations
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import covey
from covey.recipes.maxact.bank import Bank
from covey.recipes.maxact.generation import highlight
from covey.runs.settings import load_config
from tests.recipes.maxact import parts


@pytest.fixture(scope="module")
def run(common, tmp_path_factory):
    """A finished run, with two held-out activations and four held-out features, and its autoencoder's weights."""
    folder = tmp_path_factory.mktemp("run")
    weights = parts.write_sae(folder / "sae")
    own = {
        "sae": str(folder / "sae"),
        "bank": {"held_out": 2, "held_out_features": 4},
        "eval": {"random": 3},
    }
    return covey.train("maxact", common, "eval.samples=8", maxact=own, output=folder / "run"), weights


@pytest.fixture(autouse=True)
def empty_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())


def test_one_command_builds_the_bank_and_runs_both_stages(run):
    result, _ = run

    assert [(row["stage"], row["step"], row["n"]) for row in result.evals] == [
        ("start", 0, 6),
        ("sft", 2, 6),
        ("rl", 4, 6),
    ]
    assert all(row["logprob_gap"] < 1e-4 and "reward/activation" in row for row in result.metrics[2:])
    assert result.metrics[-1]["staleness"] > 1e-3
    assert json.loads((result.final / "adapter_config.json").read_text())["use_rslora"]
    assert all(-1 < row["random"] < 1 for row in result.evals)
    assert result.evals[0]["best_of_8/score"] > result.evals[0]["score"]


def test_evaluation_matches_the_stock_model_on_the_greedy_texts(run):
    result, weights = run
    bank, model = Bank(result.folder / "bank" / "held_out", parts.WIDTH), parts.stock_model()
    entries = [bank[number] for number in range(len(bank))]
    directions = torch.tensor(np.stack([entry.vector for entry in entries]))
    centre = torch.tensor(json.loads((result.folder / "bank" / "calibration.json").read_text())["centre"])

    groups = covey.generate(result.folder, [directions], "rollout.temperature=0")

    states = [parts.stock_states(model, parts.tokens_of(group.rollouts[0].text))[1:] for group in groups]
    cosines = torch.stack([(torch.nn.functional.normalize(own - centre) @ directions.T).amax(0) for own in states])
    projections = [(own @ direction).max().item() for own, direction in zip(states, directions, strict=True)]
    shares = []
    for entry, own in zip(entries[2:], states[2:], strict=True):
        feature, best = entry.record["feature"], entry.record["corpus_max_proj"] * torch.tensor(entry.vector)
        shares.append(
            float(parts.sae_activations(weights, own)[:, feature].max() / parts.sae_activations(weights, best)[feature])
        )
    # 2.5706 is Student's 97.5% point at five degrees of freedom.
    expected = {
        "score": cosines.diag().mean().item(),
        "high": cosines.diag().mean().item() + 2.5706 * stdev(cosines.diag().tolist()) / 6**0.5,
        "activation/score": cosines.diag()[:2].mean().item(),
        "projection": fmean(projections),
        "beats_corpus": fmean(p > e.record["corpus_max_proj"] for p, e in zip(projections, entries, strict=True)),
        "sae/norm_act": fmean(shares),
    }
    assert {key: result.evals[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    swaps = [(1, 0, *rest) for rest in permutations(range(2, 6)) if all(at != n for at, n in enumerate(rest, 2))]
    assert min(abs(cosines[range(6), swap].mean() - result.evals[-1]["shuffled"]) for swap in swaps) < 1e-5


def test_the_gap_is_the_score_less_that_with_shuffled_directions(run):
    result, _ = run

    row = covey.evaluate(result, "maxact.eval.score=gap", compare=False)

    assert row["metric"] == "gap"
    assert row["score"] == pytest.approx(result.evals[-1]["score"] - result.evals[-1]["shuffled"], abs=1e-5)


def test_covey_eval_repeats_the_runs_figures_and_pairs_them_with_the_start(run, cli):
    result, _ = run

    status, output, _ = cli("eval", result.folder, "--json", "-n", 1)

    row = json.loads(output)
    assert (status, row["comparison"]["n"]) == (0, 6)
    assert [row["start"]["score"], row["score"]] == pytest.approx([result.evals[n]["score"] for n in (0, -1)], abs=1e-5)


def test_generate_gives_each_tokens_activation_for_a_feature(run, cli):
    result, weights = run

    status, output, _ = cli("generate", result.folder, "maxact.feature=7", "--json", "-n", 2)

    assert status == 0
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["prompt"] for row in rows] == ["feature 7"] * 2
    for row in rows:
        states = parts.stock_states(parts.stock_model(), parts.tokens_of(row["completion"]))
        assert "".join(row["tokens"]) == row["completion"]
        assert row["activations"][0] is None
        assert row["activations"][1:] == pytest.approx(parts.sae_activations(weights, states)[1:, 7].tolist(), abs=1e-3)


def test_generate_reads_the_same_direction_from_every_format(run, cli, tmp_path):
    [vector] = parts.vectors(1)
    np.save(tmp_path / "v.npy", vector)
    vector.tofile(tmp_path / "v.f32")
    save_file({"probe": 2 * vector[None]}, tmp_path / "v.safetensors")
    (tmp_path / "v.json").write_text(json.dumps(vector.tolist()))
    files = [tmp_path / name for name in ("v.f32", "v.safetensors", "v.json")]

    status, output, _ = cli(
        "generate", run[0].folder, *files, f"maxact.vector={tmp_path / 'v.npy'}", "rollout.temperature=0"
    )

    assert status == 0
    peaks = [line for line in output.splitlines() if line.startswith("peak dot ")]
    assert peaks == peaks[:1] * 4


def test_highlighting_follows_the_activation_and_keeps_text_as_text():
    notes = {
        "tokens": ["[red]", "\x1b[2J", " fox", "!"],
        "activations": [None, 1.0, 4.0, -1.0],
        "peak": 4.0,
        "measure": "dot",
    }

    text = highlight(notes)

    assert text.plain == "[red]\\x1b[2J fox!\npeak dot 4 at ' fox'"
    styles = ["dim", "black on rgb(255,226,191)", "black on rgb(255,140,0)", "dim"]
    assert [span.style for span in text.spans] == styles


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No direction was given"),
        (None, ["20"], "there is no feature 20"),
        (None, ["3", "maxact.sae=null"], "none is set"),
        (None, ["What is 6 times 7?"], "There is no file"),
        (None, ["3", "maxact.sink=true"], "maxact.sink: the bank"),
        (np.ones(5), [], "row 0: it has 5 numbers"),
        (np.eye(32) * (np.arange(32) != 2), [], "row 2: it is all zeros"),
        (np.array([{"a": 1}]), [], "cannot be read as numbers"),
    ],
)
def test_generate_refuses_what_is_no_direction(run, cli, tmp_path, content, arguments, message):
    if content is not None:
        np.save(tmp_path / "v.npy", content)
        arguments = [tmp_path / "v.npy"]

    status, _, error = cli("generate", run[0].folder, *arguments)

    assert (status, message in error) == (2, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=null", "a corpus of texts, or to a bank"),
        ("data.eval=somewhere", "has no vecs.f32"),
        ("data.prompt_key=body", "no column of texts"),
        ("model.lora=null", "with its adapter off"),
        ("vllm.enabled=true", "edits a layer"),
        ("maxact.marker=ab", "is 2 tokens"),
        ("maxact.read_layer=4", "there is no layer 4"),
        ("maxact.bank.features=5", "Set maxact.sae"),
        ("maxact.bank.activations=0", "would be empty"),
        ("maxact.bank.target_tokens=[100, 200]", "too small for this bank"),
        ("stages.rl.maxact.read_layer=1", "a run has one bank"),
    ],
)
def test_a_bad_setting_is_refused_and_leaves_no_bank(settings, tmp_path, override, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train("maxact", settings, override)

    assert not list(tmp_path.glob("run/*bank*"))


def test_random_directions_train_without_sft_from_a_text_file(settings, tmp_path):
    (tmp_path / "corpus.txt").write_text("one line\n\nand another\nand a third\n")
    control = {"data.train": str(tmp_path / "corpus.txt"), "maxact.bank": {"activations": 0, "random": 9}}

    with pytest.raises(covey.UserError, match=r"stages\.sft=null"):
        covey.train("maxact", settings, control)
    assert [row["stage"] for row in covey.train("maxact", settings, control, "stages.sft=null").evals] == [
        "start",
        "rl",
    ]


@pytest.mark.slow
def test_sft_and_then_rl_raise_the_held_out_score_above_the_shuffled_one(settings, tmp_path):
    letters = np.random.default_rng(0).choice(list("abcd"), (200, 8))
    (tmp_path / "corpus.txt").write_text("\n".join(map("".join, letters)))
    bank = {"activations": 600, "held_out": 60, "target_tokens": [1, 1]}
    stages = {"sft": {"train": {"steps": 20}}, "rl": {"train": {"steps": 20, "lr": 1e-3, "schedule": "linear"}}}

    start, sft, rl = covey.train(
        "maxact",
        settings,
        data=tmp_path / "corpus.txt",
        maxact={"read_layer": 0, "sink": True, "bank": bank, "reward": {"form": "cosine", "fluency_floor": None}},
        rollout={"group_size": 16, "min_new_tokens": 1, "max_new_tokens": 1, "sync_every": 1},
        train={"prompts_per_step": 16},
        stages=stages,
    ).evals

    assert start["score"] < sft["score"] < rl["score"]
    assert rl["low"] > rl["shuffled_high"]


@pytest.mark.parametrize("preset", ["maxact", "maxact/qwen3-8b"])
def test_the_presets_scale_the_adapter_by_two_and_take_a_token_mean(preset):
    _, config = load_config(preset)
    lora, objective = config.model.lora, config.by_stage()["rl"].objective.settled()

    assert lora.rank_stabilised and lora.alpha / lora.rank**0.5 == 2
    assert (objective.advantage, objective.normaliser, objective.ratio_cap) == ("centred", "token", 2)
