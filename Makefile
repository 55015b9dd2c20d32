# Every target makes the virtual environment that it needs.

PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= build/lowest-venv
# Calls for each operator and dtype in `make conformance`. 0 runs them all, which takes about 20 minutes on 2 cores.
SAMPLES ?= 0
# The tests that meet a dependency, less the longest, and those whose models only a newer onnx can build.
LOWEST_TESTS ?= tests/cli tests/frontends/onnx tests/llm/test_generator.py tests/native tests/runtime \
	$(addprefix tests/frontends/torch/test_,aten.py backend.py control_flow.py export.py freeze.py gradients.py layers.py) \
	$(addprefix tests/targets/gpu/test_,cuda_host.py devices.py) $(addprefix tests/test_,cache.py loading.py readme.py) \
	--ignore tests/frontends/onnx/test_microsoft.py
TORCH := $(shell sed -n "s/^torch==//p" constraints.txt)
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt
# pip compiles no bytecode here, so without this each process of the tests would compile all of PyTorch's source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-llm bench-memory bench-calls bench-startup bench-compiler conformance fuzz fuzz-programs check-aarch64 check-install
.PHONY: check-cuda cuda-report check-windows bench-train bench-cores bench-accelerate bench-serve check-ray test-long check-tvm
.PHONY: bench-onnx bench-quantized bench-busy gpu-check check-opencl check-oclgrind check-cpus check-lowest check-families emulators

demo: $(VENV)/.llm
	$(BIN)/python examples/embed_sentences.py

test: lint $(VENV)/.pocl
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-long: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.openvino
	$(BIN)/python benchmarks/models.py $(ARGS)

bench-train: $(VENV)/.bench
	$(BIN)/python benchmarks/training.py $(ARGS)

bench-cores: $(VENV)/.bench
	$(BIN)/python benchmarks/many_cores.py $(ARGS)

bench-quantized: $(VENV)/.openvino
	$(BIN)/python benchmarks/quantized.py $(ARGS)

bench-onnx: $(VENV)/.bench
	$(BIN)/python benchmarks/onnx_models.py $(ARGS)

bench-llm: $(VENV)/.bench
	$(BIN)/python benchmarks/llm.py $(ARGS)
	$(BIN)/python benchmarks/encoder_decoders.py

bench-accelerate: $(VENV)/.openvino
	$(BIN)/python benchmarks/pipelines.py $(ARGS)

bench-serve: $(VENV)/.bench
	$(BIN)/python benchmarks/serve.py $(ARGS)

bench-memory: $(VENV)/.llm
	$(BIN)/python benchmarks/memory.py

bench-calls: $(VENV)/.bench
	$(BIN)/python benchmarks/calls.py

bench-busy: $(VENV)/.llm
	$(BIN)/python benchmarks/busy_cores.py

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

check-families: $(VENV)/.llm
	$(BIN)/python conformance/language_models.py $(ARGS)

# With a later apache-tvm-ffi, this TVM crashes as it prints its constants.
check-tvm: $(VENV)/.dev
	test -d build/tvm || $(PIP) --no-deps --target build/tvm "apache-tvm==0.27.*" "apache-tvm-ffi==0.1.14.*"
	PYTHONPATH=build/tvm $(BIN)/python -m conformance.tvm_scripts $(ARGS)
	PYTHONPATH=build/tvm $(BIN)/python -m conformance.tvm_scripts --onnx $(ARGS)

check-ray: $(VENV)/.ray
	$(BIN)/python tools/check_ray.py

fuzz: $(VENV)/.dev
	$(BIN)/python fuzz/run.py $(ARGS)
	$(BIN)/python fuzz/saved.py $(ARGS)

fuzz-programs: $(VENV)/.dev
	$(BIN)/python fuzz/programs.py $(ARGS)

check-aarch64: $(VENV)/.dev emulators
	$(BIN)/python tools/check_platform.py aarch64 $(ARGS)
	$(BIN)/python tools/check_aarch64_kernels.py

check-windows: $(VENV)/.dev
	command -v wine || (apt-get update && apt-get install -y --no-install-recommends wine wine64)
	$(BIN)/python tools/check_platform.py windows $(ARGS)

check-cpus: $(VENV)/.dev emulators
	$(BIN)/python tools/check_cpus.py

emulators:
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc || (apt-get update && apt-get install -y qemu-user gcc-aarch64-linux-gnu)

check-lowest: $(LOWEST_VENV)/.lowest
	$(LOWEST_VENV)/bin/pytest -q -n auto --maxprocesses 4 --dist loadfile $(LOWEST_TESTS)

# `===` leaves out the build for CPUs, whose version only adds a label.
check-cuda: $(VENV)/.dev
	test -d build/cuda-torch || $(PIP) --target build/cuda-torch "torch===$(TORCH)" "nvidia-cuda-crt==13.0.*"
	$(BIN)/python -m tools.check_cuda $(ARGS)

cuda-report: $(VENV)/.dev
	$(BIN)/python -m tools.cuda_report $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python -c "import supple; supple.empty(1, device='cuda')"
	SUPPLE_TEST_GPU=cuda $(BIN)/pytest -q -n 4 --dist loadfile tests/targets/gpu \
		-k "not (test_case or test_family or cuda_code or test_emulator or starves)"
	$(BIN)/python benchmarks/gpu.py $(ARGS)

check-opencl: $(VENV)/.pocl
	SUPPLE_TEST_GPU=opencl $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile tests/targets/gpu

check-oclgrind: $(VENV)/.dev
	command -v oclgrind || (apt-get update && apt-get install -y oclgrind)
	$(BIN)/python tools/check_oclgrind.py

check-install: $(VENV)/.dev
	$(BIN)/python tools/check_install.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.llm $(VENV)/.dev $(VENV)/.bench $(VENV)/.ray: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

$(VENV)/.pocl: $(VENV)/.dev tools/install_pocl.py
	$(BIN)/python tools/install_pocl.py
	touch $@

# What users install is at its lowest stated version. The tools of the tests are then as new as that allows.
$(LOWEST_VENV)/.lowest: UV = $(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/lowest.txt
$(LOWEST_VENV)/.lowest: pyproject.toml tools/install_pocl.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check uv
	$(@D)/bin/python tools/lowest_versions.py > $(@D)/lowest.txt
	$(UV) --resolution lowest-direct --requirement pyproject.toml --extra cuda --extra llm --extra onnx --extra opencl
	$(UV) --editable ".[dev]"
	$(@D)/bin/python tools/install_pocl.py
	touch $@

# Without their dependencies, which leaves out their telemetry package. The extra has the others.
$(VENV)/.openvino: $(VENV)/.bench
	$(PIP) --no-deps openvino nncf
	touch $@
