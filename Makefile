PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep gpu lint

demo: .venv/.installed
	$(BIN)/infoprune run --image-size 24 --train-epochs 6 --preset deploy --speedup 2.5 --epochs 10 --latency-threads 1

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

sweep: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m sweep

gpu: .venv/.installed-dev
	$(BIN)/python -c "import torch; raise SystemExit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(BIN)/pytest -n 2 tests/test_cuda.py
	$(BIN)/torchrun --nproc-per-node gpu benchmarks/sharding.py ddp --device cuda --batch-size 32
	$(BIN)/torchrun --nproc-per-node gpu benchmarks/sharding.py fsdp --device cuda --batch-size 32

# mypy cannot follow the folders' install names, so it reads a copy laid out as installed.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R pruner build/typed/infoprune && cp -R metrics stages build/typed/infoprune/
	$(BIN)/mypy build/typed/infoprune pipeline.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[onnx]"
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch .venv/.installed $@
