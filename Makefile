# Every target sets up what it needs, in .venv and .tools. It takes Python 3.11 or later.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
# A command to run tests and benchmarks under, such as a network sandbox.
UNDER ?=
PYTEST := $(UNDER) $(BIN)/python -m pytest -q
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-slow test-imitation test-extra test-stacks lint bench gpu gpu-wheels

demo: .venv/.product
	$(UNDER) $(BIN)/guard demo

QUICK := -n auto --maxprocesses 4 --dist loadfile -m "not slow and not gpu"
test: .venv/.development
	$(PYTEST) $(QUICK)

SLOW := GUARD_TEST_INSTALL=1 PIP_NO_INDEX=1 PIP_FIND_LINKS=$(CURDIR)/.tools/wheels $(PYTEST) -n 2 --dist loadfile
test-slow: .venv/.models .venv/.wheels .venv/.ray-default
	.ci/tools
	$(SLOW) -m "slow and not extra and not stack and not gpu"

# Tests marked `gpu`, on torch's CUDA build over tests/imitation.
IMITATED := $(UNDER) .tools/cuda/bin/python -m tests.imitation python -m pytest -q -n 2
GPU_TESTS = $(shell grep -rlE 'device_job|mark\.(gpu|imitation)' --include 'test_*.py' tests)
test-imitation: .tools/cuda/installed
	$(IMITATED) -m "gpu and not extra" $(GPU_TESTS)

test-extra: .tools/cuda/installed .venv/.models .venv/.wheels .venv/.transformers-4 .venv/.image-base .venv/.oldest-torch .venv/.oldest-ray
	.ci/slurm
	$(SLOW) -m "extra and not gpu"
	$(IMITATED) -m gpu $(GPU_TESTS)
	PYTHONPATH=.tools/transformers-4 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p pytest_timeout -m "not slow" tests/trainers/test_huggingface.py
	PYTHONPATH=$(CURDIR)/.tools/oldest-ray $(PYTEST) tests/launch tests/cluster/test_trainer.py
	PYTHONPATH=$(CURDIR)/.tools/oldest-ray $(PYTEST) tests/cluster/test_faults.py -k "lost_node or drained_node"
	$(UNDER) .tools/oldest-torch/bin/python -m pytest -q $(QUICK)

STACKS ?= $(patsubst tests/stacks/%/requirements.txt,%,$(wildcard tests/stacks/*/requirements.txt))
test-stacks: $(STACKS:%=.tools/stacks/%/installed)
	$(PYTEST) -n 2 --dist loadgroup tests/stacks -k "$(subst $() ,- or ,$(strip $(STACKS)))-"
	set -e; for name in $(filter keras fastai,$(STACKS)); do \
		$(UNDER) .tools/stacks/$$name/bin/python -m pytest -q tests/unedited/test_keras_and_fastai.py; done

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

BENCHMARKS ?= step_cost fixed_cost commands check_checkpoint checkpoint_plan lora restart coordinator replay_speed chaos healthy_runs cures
bench: .venv/.benchmarks
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; HF_HUB_OFFLINE=1 PYTHONPATH=.tools/peers $(UNDER) $(BIN)/python benchmarks/$$name.py; done
	$(if $(CURVES),$(BIN)/python benchmarks/curves.py "$(CURVES)")

# With the machine's own Python and torch, and no network.
gpu:
	$(PYTHON) -m tests.gpu

# What `make gpu` needs beyond the usual packages of a PyTorch image. Fetch it where there is a network.
GPU_PYTHON ?= 3.12
WHEELS := $(PYTHON) -m pip download --quiet --dest .tools/gpu-wheels --only-binary :all: --python-version $(GPU_PYTHON) \
	--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64
gpu-wheels:
	rm -rf .tools/gpu-wheels
	$(WHEELS) pydantic cryptography beautifulsoup4 json5 json-repair
	$(WHEELS) --no-deps grpcio-health-checking==1.62.3

.venv/.product: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(PIP) --upgrade "pip>=25.1"
	$(PIP) -c constraints.txt -e .
	touch $@

.venv/.development: .venv/.product
	$(PIP) -c constraints.txt -e ".[huggingface,lightning,s3,tensorboard]" --group dev
	touch $@

.venv/.models: .venv/.development
	$(BIN)/hf download --quiet distilbert/distilgpt2 config.json model.safetensors \
		tokenizer.json tokenizer_config.json vocab.json merges.txt
	touch $@

# The tests that install the package take what it needs from here, and not from the network.
.venv/.wheels: .venv/.development
	cd deploy && $(BIN)/python -c "import install_coordinator as i; print(*i.coordinator_requirements(), sep='\n')" \
		| $(BIN)/python -m pip download --quiet --dest $(CURDIR)/.tools/wheels -r /dev/stdin hatchling
	touch $@

# The training image's Ray, with its job server. Kept apart, because it slows the start of every other test's Ray.
.venv/.ray-default: .venv/.development
	$(PIP) --upgrade --target .tools/ray-default "ray[default]==$$($(BIN)/python -c 'import ray; print(ray.__version__)')"
	touch $@

# arc-training, which the step benchmark compares with, is under the AGPL and so is kept out of the environment.
.venv/.benchmarks: .venv/.development
	$(BIN)/hf download --quiet openai-community/gpt2 config.json model.safetensors \
		tokenizer.json tokenizer_config.json vocab.json merges.txt
	$(PIP) --upgrade --no-deps --target .tools/peers arc-training==5.2.0.post1
	touch $@

.tools/stacks/%/installed: tests/stacks/%/requirements.txt .ci/stack .venv/.development
	.ci/stack $*

.tools/cuda/installed: .ci/cuda .venv/.development
	.ci/cuda

.venv/.oldest-torch: .venv/.development .ci/oldest-torch
	.ci/oldest-torch
	touch $@

# The oldest Ray that pyproject.toml allows.
.venv/.oldest-ray: .venv/.development
	$(PIP) --upgrade --no-deps --target .tools/oldest-ray \
		"ray==$$(sed -n 's/^ *"ray\[train\]>=\([0-9.]*\)",$$/\1/p' pyproject.toml)"
	touch $@

.venv/.image-base: .venv/.development .ci/image-base deploy/Dockerfile
	.ci/image-base
	touch $@

# The Trainer of transformers 4 has another loop, and an adapter of its own.
.venv/.transformers-4: .venv/.development
	$(PIP) --upgrade --no-deps --target .tools/transformers-4 \
		transformers==4.57.6 accelerate==1.4.0 datasets==4.1.1 "huggingface-hub<1" "tokenizers==0.22.*"
	touch $@
