# Every target makes the virtual environment that it needs.

PYTHON ?= python3
VENV ?= .venv
# Calls for each operator and dtype in `make conformance`. 0 runs them all, which takes about 20 minutes on 2 cores.
SAMPLES ?= 0
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint bench bench-llm bench-memory bench-calls bench-startup bench-compiler conformance fuzz check-aarch64 check-install
.PHONY: gpu-check check-opencl check-oclgrind

demo: $(VENV)/.llm
	$(BIN)/python examples/embed_sentences.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.openvino
	$(BIN)/python benchmarks/models.py $(ARGS)

bench-llm: $(VENV)/.bench
	$(BIN)/python benchmarks/llm.py $(ARGS)

bench-memory: $(VENV)/.llm
	$(BIN)/python benchmarks/memory.py

bench-calls: $(VENV)/.bench
	$(BIN)/python benchmarks/calls.py

bench-startup: $(VENV)/.bench
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/warm_start.py

bench-compiler: $(VENV)/.llm
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/handwritten.py

conformance: $(VENV)/.dev
	$(BIN)/python conformance/operators.py --samples $(SAMPLES)
	$(BIN)/python conformance/models.py
	$(BIN)/python conformance/onnx_nodes.py

fuzz: $(VENV)/.dev
	$(BIN)/python fuzz/run.py $(ARGS)
	$(BIN)/python fuzz/saved.py $(ARGS)

check-aarch64: $(VENV)/.dev
	command -v qemu-aarch64 aarch64-linux-gnu-gcc || (apt-get update && apt-get install -y qemu-user gcc-aarch64-linux-gnu)
	$(BIN)/python tools/check_aarch64.py

gpu-check: $(VENV)/.dev
	$(BIN)/python -c "import supple; supple.empty(1, device='cuda')"
	SUPPLE_TEST_GPU=cuda $(BIN)/pytest -q -n 4 --dist loadfile tests/targets/gpu -k "not (test_case or test_family or cuda_code)"
	$(BIN)/python benchmarks/gpu.py $(ARGS)

check-opencl: $(VENV)/.dev
	SUPPLE_TEST_GPU=opencl $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile tests/targets/gpu

check-oclgrind: $(VENV)/.dev
	command -v oclgrind || (apt-get update && apt-get install -y oclgrind)
	$(BIN)/python tools/check_oclgrind.py

check-install: $(VENV)/.dev
	$(BIN)/python tools/check_install.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.llm $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

# Without its dependencies, which leaves out its telemetry package.
$(VENV)/.openvino: $(VENV)/.bench
	$(PIP) --no-deps openvino
	touch $@
