# Each target sets up what it needs in .venv. Another torch: make test TORCH=2.11.0 VENV=.venv-2.11
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
GPU_VENV ?= .venv-gpu
BIN := $(VENV)/bin
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
NATIVE := setup.py $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test-unit test test-slow bytecode lint bench bench-race bench-checkpoint bench-cluster clean gpu gpu-test gpu-bench gpu-wheels gpu-venv

# A torch that the machine already has suits its driver and needs no network. So the demo uses it,
# unless TORCH or VENV asks for another, or .venv has been made.
HAS_TORCH = $(shell $(PYTHON) -c 'from importlib.metadata import version; \
	assert (2, 11) <= tuple(map(int, version("torch").split(".")[:2])) < (2, 15); print("yes")' 2>/dev/null)
PINNED = $(wildcard $(VENV)/.torch)$(filter-out file,$(origin TORCH) $(origin VENV))
# Here GPU_PYTHON is still empty, unless it was given.
MACHINES_TORCH := $(or $(GPU_PYTHON),$(if $(PINNED),,$(HAS_TORCH)))
DEMO_PYTHON = $(if $(MACHINES_TORCH),$(GPU_PYTHON),$(BIN)/python)
RANKS ?= $$($(DEMO_PYTHON) -c 'from torch import cuda; print(cuda.device_count() if cuda.is_available() else 2)')

demo: $(if $(MACHINES_TORCH),$(if $(GPU_PYTHON),,$(GPU_VENV)/.demo),$(VENV)/.demo)
	$(DEMO_PYTHON) -m zeroimpl run --nproc-per-node $(RANKS) examples/finetune.py $(ARGS)

test-unit: bytecode
	$(PYTEST) -m 'not slow' tests/unit $(ARGS)

test: bytecode
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: bytecode
	$(PYTEST) -m slow $(ARGS)

# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile for 0.4 s.
bytecode: $(VENV)/.dev
	@$(BIN)/python -m compileall -q zeroimpl benchmarks tests

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `python -m benchmarks` lists every subject; docs/reference/benchmarks.md has the figures.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks race --lineup usual $(ARGS)
	$(BIN)/python -m benchmarks overhead --measure breakdown
	$(BIN)/python -m benchmarks kernel
	$(BIN)/python -m benchmarks aio
	$(BIN)/python -m benchmarks nvme

bench-race: $(VENV)/.bench
	$(BIN)/python -m benchmarks race --workloads gpt2 --fresh
	$(BIN)/python -m benchmarks race --workloads llama-deep --rounds 3
	$(BIN)/python -m benchmarks race
	$(BIN)/python -m benchmarks race --workloads mixture --libraries zeroimpl deepspeed ddp --rounds 3
	$(BIN)/python -m benchmarks race --workloads ulysses --libraries zeroimpl deepspeed ddp
	$(BIN)/python -m benchmarks sequence-memory
	$(BIN)/python -m benchmarks overhead --measure host-time tracing
	$(BIN)/python -m benchmarks scaling --rounds 4
	$(BIN)/python -m benchmarks soak

bench-checkpoint: $(VENV)/.bench
	$(BIN)/python -m benchmarks checkpoint $(ARGS)
	$(BIN)/python -m benchmarks checkpoint --memory

bench-cluster: $(VENV)/.bench
	$(BIN)/python -m benchmarks cluster $(ARGS)
	$(BIN)/python -m benchmarks convergence

clean:
	rm -rf $(VENV) $(GPU_VENV) $(WHEELS) build dist *.egg-info zeroimpl/*/*.so

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@

# The GPU targets need no network; see docs/guides/gpu.md. DEVICE=simulated rehearses them on the CPU.
DEVICE ?= cuda
GPU_SECONDS ?= $(if $(filter gpu,$@),520,450)
RESULTS ?= gpu-results
GPU_PYTHON ?= $(GPU_VENV)/bin/python
GPU_WORKERS ?= $(if $(filter cuda,$(DEVICE)),11,0)
WHEELS ?= .wheels
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64
# With torch, NumPy and Transformers, which the machine must have, these meet every requirement.
# `zeroimpl doctor`, which `make gpu` runs, fails if one is missing.
GPU_TOOLS := 'setuptools>=77,<82' 'pybind11>=2.12' ninja pytest pytest-xdist
GPU_LIBRARIES := packaging 'pydantic>=2.12' 'hjson>=3.1' 'jinja2>=3' 'safetensors>=0.4' 'psutil>=5.9' \
	'matplotlib>=3.8' 'pyyaml>=6' 'ruamel.yaml>=0.18' 'tabulate>=0.9' tqdm 'xxhash>=3' einops msgpack py-cpuinfo
OFFLINE = $(if $(wildcard $(WHEELS)),--isolated --no-index --find-links $(WHEELS))
GPU_INSTALL = PATH="$(abspath $(GPU_VENV))/bin:$$PATH:$$($(PYTHON) -c 'import sys; print(sys.prefix)')/bin" \
	$(GPU_VENV)/bin/python -m pip install $(OFFLINE) --disable-pip-version-check --quiet --no-compile \
	--no-build-isolation --no-warn-conflicts
# A fresh machine's disk is slow to yield torch and Transformers, which it can do during the build.
WARM_UP = $(PYTHON) -c 'import torch._dynamo; from transformers import LlamaForCausalLM' 2>/dev/null
# Setting up counts against the time.
SET_UP = deadline=$$(($$(date +%s) + $(GPU_SECONDS))) && $(MAKE) --no-print-directory gpu-venv

gpu:
	@$(SET_UP) && exec $(GPU_PYTHON) -m benchmarks gpu --device $(DEVICE) --deadline $$deadline \
		--results "$(RESULTS)" $(if $(RESUME),--resume "$(RESUME)") $(ARGS)

gpu-test:
	@$(SET_UP) && ZEROIMPL_TEST_DEVICE=$(DEVICE) PYTHONUNBUFFERED=1 $(GPU_PYTHON) -m pytest \
		tests/gpu -n $(GPU_WORKERS) --dist loadgroup -q --tb=short --deadline $$deadline $(ARGS)

gpu-bench:
	@$(SET_UP) && $(GPU_PYTHON) -m benchmarks race --device $(DEVICE) \
		--seconds $$((deadline - $$(date +%s))) $(ARGS)

# DeepSpeed is published as source only. With none of its operators built, its wheel is portable.
# matplotlib pulls in NumPy, which is large, and which the machine has.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: \
		--python-version $(WHEELS_PYTHON) --platform manylinux_2_28_$(WHEELS_ARCH) \
		--platform manylinux2014_$(WHEELS_ARCH) --platform manylinux2010_$(WHEELS_ARCH) \
		$(GPU_TOOLS) $(GPU_LIBRARIES) $(MORE_WHEELS)
	$(if $(MORE_WHEELS),,rm -f $(WHEELS)/numpy-*.whl)
	DS_BUILD_OPS=0 $(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) --no-deps --use-pep517 \
		$$(grep -o 'deepspeed==[0-9.]*' pyproject.toml)
	@du -sh $(WHEELS)

gpu-venv: $(if $(filter $(GPU_VENV)/bin/python,$(GPU_PYTHON)),$(GPU_VENV)/.ready)
	@:

$(GPU_VENV)/.ready: $(WHEELS) $(GPU_VENV)/.demo
	@$(GPU_INSTALL) --no-deps deepspeed
	@touch $@

$(WHEELS):
	@echo "Run 'make gpu-wheels' with a network, and bring $(WHEELS) along."; exit 1

# --system-site-packages would miss a torch that is itself in a venv, so a .pth file names its place.
# --no-deps keeps pip from judging the machine's torch by the CUDA packages that it pins.
$(GPU_VENV)/.demo: pyproject.toml $(NATIVE)
	@echo "Building zeroimpl in $(GPU_VENV), with this machine's torch and $(if $(OFFLINE),$(WHEELS),the package index)."
	@$(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	@$(PYTHON) -c 'import sys; [print(f"import site; site.addsitedir({path!r})") for path in sys.path if path.endswith("-packages")]' \
		> "$$(echo $(GPU_VENV)/lib/python*/site-packages)/machine.pth"
	@$(GPU_INSTALL) $(GPU_TOOLS) $(GPU_LIBRARIES) $(MORE_WHEELS) $(if $(OFFLINE),,numpy 'transformers>=5') \
		|| { echo "With no network, run 'make gpu-wheels' elsewhere, and bring $(WHEELS) along."; exit 1; }
	@$(WARM_UP) & $(GPU_INSTALL) --no-deps -e . && wait
	@touch $@
