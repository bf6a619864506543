# Each target sets up what it needs in .venv. Another torch: make test TORCH=2.11.0 VENV=.venv-2.11
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := setup.py $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test lint bench clean

demo: $(VENV)/.demo
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 examples/finetune.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.train $(ARGS)
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.kernel
	$(BIN)/python -m benchmarks.aio
	$(BIN)/python -m benchmarks.nvme

clean:
	rm -rf $(VENV) build dist *.egg-info zeroimpl/*/*.so

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
