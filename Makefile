# Each target sets up what it needs in .venv and build/.

# A Mac's own python3 is too old, so take the first that is new enough.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null \
	&& { echo $$python; break; }; done)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
PROMPT ?= Why is the sea salty?

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
VLLM := build/vllm
STUBGEN := $(BIN)/python -m nanobind.stubgen --quiet --module tokensampler._core --output-file
PACKAGE := pyproject.toml constraints.txt CMakeLists.txt \
	$(shell find tokensampler/backends/cpu -name '*.h' -o -name '*.cpp')
NATIVE := $(shell find tokensampler tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.inc')

.PHONY: demo test test-cuda test-vllm bench lint stub llama

demo: .venv/mlx
	$(BIN)/tokensampler generate "$$PROMPT" --temperature 0.7 --top-p 0.9 --seed 42 --max-tokens 40
demo: export PROMPT := $(value PROMPT)

test: .venv/dev llama
	$(BIN)/pytest -q

# On a machine with an NVIDIA GPU. $(PYTHON) needs torch's CUDA build, NumPy and pytest, and gets
# this package installed.
test-cuda:
	$(PYTHON) -m pip install --quiet --no-deps --editable .
	TOKENSAMPLER_REQUIRE_CUDA=1 $(PYTHON) -m pytest -q tests/conformance tests/gpu tests/cuda \
		-k cuda -m 'not model and not emulated' --ignore tests/conformance/test_properties.py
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

# llama.cpp is a peer in some tests and benchmarks, which are left out without it.
llama: $(if $(CONDA),build/llama)
	@$(if $(CONDA),true,echo "No micromamba, mamba or conda, so no comparison with llama.cpp.")

build/llama:
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge \
		'llama.cpp=9222=cpu*'
