PYTHON ?= python3
BIN := .venv/bin

VLLM_BIN ?= .venv-vllm/bin

.PHONY: demo test lint bench evidence gpu-check gpu-check-offline gpu-wheels test-kills test-nodes test-slow test-slurm test-vllm

demo: .venv/.installed
	$(BIN)/covey demo $(ARGS)

test: lint
	$(BIN)/pytest -n 2 -q -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 -q -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

evidence: .venv/.installed
	$(BIN)/python -m evidence $(ARGS)

gpu-check: .venv/.installed-dev
	$(BIN)/python -m pip install --quiet -e ".[hybrid]"
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# For a GPU host that has PyTorch and Transformers but no network: see docs/gpu.md.
HOST := --python-version 3.12 --implementation cp --only-binary=:all: \
	$(foreach tag,2014 _2_17 _2_26 _2_27 _2_28,--platform manylinux$(tag)_x86_64)

gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet $(HOST) --dest .wheels 'pydantic>=2.11'
	$(PYTHON) -m pip download --quiet $(HOST) --dest .wheels --no-deps -r benchmarks/gpu_check/wheels.txt
	$(PYTHON) -m pip wheel --quiet --wheel-dir .wheels --no-deps rouge-score
	du -sm .wheels | awk '{ print $$1 " MiB of wheels"; exit $$1 >= 50 }'

gpu-check-offline:
	test -d .wheels/site || $(PYTHON) -m pip install --quiet --no-index --no-deps --target .wheels/site .wheels/*.whl
	PYTHONPATH=$(CURDIR):$(CURDIR)/src:$(CURDIR)/.wheels/site $(PYTHON) -m benchmarks.gpu_check $(ARGS)

test-kills: .venv/.installed-dev
	COVEY_TEST_KILLS=1 $(BIN)/pytest -q tests/runs/test_every_kill.py

test-nodes: .venv/.installed-dev
	COVEY_TEST_NODES=1 $(BIN)/pytest -q tests/launchers/test_nodes.py

# Starts a private one-node cluster on loopback. It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: .venv/.installed-dev
	COVEY_TEST_SLURM=1 $(BIN)/pytest -q tests/launchers/test_real_slurm.py

# vLLM pins its own PyTorch, so it has its own environment: docs/scaling.md says how to make one.
test-vllm:
	COVEY_TEST_VLLM=1 PYTHONPATH=src $(VLLM_BIN)/python -m pytest -q tests/vllm/test_real_vllm.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[recipes]"
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/.installed
