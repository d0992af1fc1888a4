# Each target sets up what it needs in .venv and build/.

# A Mac's own python3 is too old, so take the first that is new enough.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null \
	&& { echo $$python; break; }; done)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
WORKERS ?= 2
PROMPT ?= Why is the sea salty?

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
VLLM := build/vllm
INSTALL_OLDEST := bin/python -m pip install --quiet --constraint constraints-oldest.txt
PYTEST := -m pytest -q --numprocesses $(WORKERS) --dist loadfile
CREATE = $(CONDA) create --quiet --yes --prefix "$(CURDIR)/$1" --override-channels -c conda-forge
TEST_TOOLS := hypothesis pytest pytest-xdist
STUBGEN := $(BIN)/python -m nanobind.stubgen --quiet --module tokensampler._core --output-file
PACKAGE := pyproject.toml constraints.txt CMakeLists.txt \
	$(shell find tokensampler/backends/cpu -name '*.h' -o -name '*.cpp')
NATIVE := $(shell find tokensampler tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.inc')

.PHONY: demo bench lint stub llama
.PHONY: test test-all test-slow test-metal-default test-oldest test-free-threaded
.PHONY: test-vllm test-cuda

demo: .venv/mlx
	$(BIN)/tokensampler generate "$$PROMPT" --temperature 0.7 --top-p 0.9 --seed 42 --max-tokens 40
demo: export PROMPT := $(value PROMPT)

test: .venv/dev
	$(BIN)/python $(PYTEST) -m 'not slow'

test-all: test test-slow test-oldest test-free-threaded
test-all: $(if $(filter Linux,$(shell uname)),test-metal-default test-vllm)

# Sanitizers, qemu, the emulated GPUs in full, pretrained models, packaging and benchmarks.
test-slow: .venv/dev llama
	$(BIN)/python $(PYTEST) -m slow

# mlx-lm's loops and the server as a Mac runs them, with the emulator in place of its GPU.
test-metal-default: .venv/dev
	$(BIN)/python $(PYTEST) -m 'not slow' --emulate-metal tests/mlx_lm tests/server

# The workers share the cores, so torch's own threads would only wait for each other.
test test-slow test-metal-default test-oldest: export OMP_NUM_THREADS := 1

ifneq ($(CONDA),)
KNOWN_ANSWERS := tests/conformance/test_known_answers.py tests/categorical/test_known_answers.py
ON_THE_CPU := -m 'not slow' -k 'not metal and not cuda'

test-oldest: build/oldest-mlx/ready
	build/oldest/bin/python $(PYTEST) $(ON_THE_CPU) $(KNOWN_ANSWERS) tests/hf tests/scoring
	build/oldest-mlx/bin/python $(PYTEST) $(ON_THE_CPU) tests/mlx_lm \
		tests/sampler/test_arrays.py --ignore tests/mlx_lm/test_mlx_vlm.py

test-free-threaded: build/free-threaded/ready
	build/free-threaded/bin/python -c 'import sys, tokensampler; assert not sys._is_gil_enabled()'
	build/free-threaded/bin/python $(PYTEST) $(ON_THE_CPU) $(KNOWN_ANSWERS) tests/native \
		tests/generation tests/sampler/test_object.py
else
test-oldest test-free-threaded:
	@echo "No micromamba, mamba or conda, so $@ is left out."; test -z "$$CI"
endif

# On a machine with an NVIDIA GPU. $(PYTHON) needs torch's CUDA build, NumPy and pytest, and gets
# this package installed. If it has the build tools too, nothing is downloaded.
test-cuda:
	$(PYTHON) -m pip install --quiet 'scikit-build-core>=0.11' 'nanobind>=2.5'
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --editable .
	TOKENSAMPLER_REQUIRE_CUDA=1 $(PYTHON) -m pytest -q tests/conformance tests/gpu tests/cuda \
		-k cuda -m 'not model and not emulated' --ignore tests/conformance/test_properties.py \
		--ignore tests/cuda/test_nvrtc.py
	$(PYTHON) -m benchmarks.cuda

# Real vLLM on the CPU, on Linux. It needs other versions than .venv has.
test-vllm: $(VLLM)/tokensampler
	$(VLLM)/bin/python -m pytest -q --confcutdir tests/vllm tests/vllm

bench: .venv/dev llama
	$(BIN)/python -m benchmarks

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	mkdir -p build && $(STUBGEN) build/_core.pyi && diff -u tokensampler/_core.pyi build/_core.pyi
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# After a change to the native module's functions.
stub: .venv/dev
	$(STUBGEN) tokensampler/_core.pyi

$(BIN)/pip:
	$(if $(PYTHON),,$(error tokensampler needs Python 3.10 or later: install it, or set PYTHON))
	$(PYTHON) -m venv .venv

.venv/mlx: $(PACKAGE) | $(BIN)/pip
	$(INSTALL) --editable '.[mlx]'
	touch $@

# The tests use a part of mlx-vlm that needs none of its many dependencies.
.venv/dev: $(PACKAGE) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps mlx-vlm
	touch $@ .venv/mlx

# vLLM's wheel is for CUDA, so it is installed without what only a GPU needs.
$(VLLM)/requirements.txt: tests/vllm/requirements.py
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps vllm==0.35.0
	$(VLLM)/bin/python tests/vllm/requirements.py >$@.new
	$(VLLM)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $@.new \
		torch==2.13.0 transformers==5.25.1 triton==3.9.0 pytest
	mv $@.new $@

$(VLLM)/tokensampler: $(VLLM)/requirements.txt $(PACKAGE)
	$(VLLM)/bin/pip install --quiet --no-deps --editable .
	touch $@

# Other Pythons come from conda-forge, which also has an old torch without CUDA.
build/oldest/bin/python:
	$(call CREATE,build/oldest) python=3.10 pip numpy=1.24 'pytorch=2.4.1=cpu_generic*'

build/oldest/ready: $(PACKAGE) constraints-oldest.txt | build/oldest/bin/python
	$(@D)/$(INSTALL_OLDEST) --editable '.[hf,grammar]' transformers==4.46.1 $(TEST_TOOLS) \
		jsonschema ml_dtypes pydantic
	touch $@

# mlx-lm needs transformers 5, so it gets a layer of its own over the same Python and package.
build/oldest-mlx/ready: build/oldest/ready
	build/oldest/bin/python -m venv --system-site-packages --without-pip $(@D)
	$(@D)/$(INSTALL_OLDEST) 'tokensampler[mlx]' transformers==5.0.0
	touch $@

build/free-threaded/bin/python:
	$(call CREATE,build/free-threaded) python-freethreading=3.14 pip

build/free-threaded/ready: $(PACKAGE) | build/free-threaded/bin/python
	$(@D)/bin/python -m pip install --quiet --editable . $(TEST_TOOLS)
	touch $@

# llama.cpp is a peer in some tests and benchmarks, which are left out without it.
llama:
	@test -f build/llama/include/llama.h \
		|| $(if $(CONDA),$(call CREATE,build/llama) 'llama.cpp=9222=cpu*',false) \
		|| { echo "llama.cpp could not be installed with micromamba, mamba or conda," \
			"so nothing is compared with it."; test -z "$$CI"; }
