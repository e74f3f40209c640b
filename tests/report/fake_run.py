"""Run folders written by hand, in the format that training writes."""

import json

HOSTILE = '</script><img src=x onerror="window.attacked=1"><!--<script>\x1b[2J\ud83d'


def rollout(text, reward=0.0, advantage=0.0, **more):
    row = {"text": text, "length": len(text), "stop": "stop", "rewards": {"math": reward}, "reward": reward}
    return row | {"advantage": advantage, "failure": None, "notes": {}} | more


def group(step, name, rollouts=None, prompt=None, answer="4", **head):
    rollouts = rollouts or [rollout("four", 1.0, 0.7), rollout("five", 0.0, -0.7)]
    row = {"version": 1, "step": step, "stage": "rl", "id": str(name), "size": len(rollouts)}
    row |= {"no_signal": None, "cut_off": 0, "failed": 0} | head
    return row | {"prompt": prompt or f"Question {name}", "answer": answer, "rollouts": rollouts}


def write_run(folder, groups, config="version: 1\nrecipe: grpo\n", evals=()):
    (folder / "rollouts").mkdir(parents=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    by_step = {}
    for row in groups:
        by_step.setdefault(row["step"], []).append(row)
    for step, rows in by_step.items():
        _write(folder / "rollouts" / f"step{step:06d}-rank0.jsonl", rows)
    fields = ("reward", "reward/math", "length", "entropy", "kl", "logprob_gap", "grad_norm")
    _write(folder / "metrics.jsonl", [{"step": n, "stage": "rl", **dict.fromkeys(fields, n / 10)} for n in by_step])
    _write(folder / "evals.jsonl", evals)
    return folder


def _write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
