import json

import pytest
import torch

from tests import tiny

UNEVEN = ["model.stop_tokens=[a,b,c,d,e,f,g,h,i,j,k,l]", "train.micro_batch_tokens=60", "train.epsilon=1e-3"]
ONE_RANK_FLAT = [f"rewards=['{tiny.ROOT}/tests/tiny_rewards.py:letters_if_even']", "data.shuffle=false"]
CASES = [
    *([f"objective.name={name}", "train.prompts_per_step=3"] for name in ("grpo", "dr_grpo", "bnpo", "rloo")),
    ["objective.name=gspo", "train.minibatches=2"],
    ["objective.name=cispo", "train.passes=2"],
    ["objective.name=dapo", *ONE_RANK_FLAT],
    ["train.prompts_per_step=1"],
    ["parallel.sharding=zero3", *ONE_RANK_FLAT],
    ["parallel.sharding=zero3", "objective.kl_coef=0.5", "train.prompts_per_step=3"],
    ["parallel.sharding=zero3", "objective.kl_coef=0.5", "model.lora.rank=2"],
]


def test_two_ranks_whole_or_sharded_compute_one_ranks_gradients(tiny_run, tmp_path):
    cases = [[*UNEVEN, *case] for case in CASES]
    tiny.torchrun("tests.training.ranks", json.dumps(tiny_run), json.dumps(cases), str(tmp_path / "out.pt"))

    for case, steps in zip(cases, torch.load(tmp_path / "out.pt"), strict=True):
        trainer = tiny.make_trainer(tiny_run, *case)
        for metrics, gradients in steps:
            expected_metrics, expected = tiny.step_gradients(trainer)
            assert expected_metrics["grad_norm"] > 0
            torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3, msg=f"{case}: {{}}".format)
            assert tiny.untimed([metrics])[0] == pytest.approx(tiny.untimed([expected_metrics])[0], abs=1e-4, rel=1e-4)
