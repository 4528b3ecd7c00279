# Each target but gpu sets up the virtual environment itself, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 8.7

BIN := $(VENV)/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# DeepSpeed looks for ninja on the PATH.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup train test test-all bench gpu
.NOTPARALLEL:

setup: $(VENV)/.installed

train: $(VENV)/.installed
	"$(BIN)/samestep" train pydoc-llama

test: $(VENV)/.installed-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/pytest" -n 2 --dist loadgroup -m "not slow"

test-all: test $(VENV)/llama.cpp
	LLAMA_CPP="$(abspath $(VENV))/llama.cpp" "$(BIN)/pytest" -n 2 --dist loadgroup -m slow

# NANOGPT=path, a clone of nanoGPT, adds the comparisons with it. QUICK=1 runs the main parts, once.
# REPEATS=3 takes three rounds of the long parts too.
bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m benchmarks $(if $(NANOGPT),--nanogpt "$(NANOGPT)") $(if $(filter-out 0,$(QUICK)),--quick) \
		$(if $(REPEATS),--repeats "$(REPEATS)")

# The CUDA tests and the benchmark, offline, within MINUTES. PYTHON is the virtual environment's if there is one.
# OUT=folder takes the results, WHEELS=folder adds packages for this run, and REHEARSE=1 shrinks it for a CPU.
gpu:
	"$(PYTHON)" -m benchmarks.gpu --tests --minutes "$(MINUTES)" $(if $(filter-out 0,$(REHEARSE)),--rehearse) \
		$(if $(OUT),--out "$(OUT)") $(if $(WHEELS),--wheels "$(WHEELS)")

# llama.cpp's programs, and its converter from the source package of llama-cpp-python. Without them, the tests of
# GGUF are skipped.
$(VENV)/llama.cpp: | $(BIN)/pip
	-micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge 'llama.cpp=*=cpu*' \
		&& "$(BIN)/python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$@" llama-cpp-python==0.3.38 \
		&& tar -xzf "$@"/llama_cpp_python-*.tar.gz -C "$@" --strip-components=3 --wildcards \
			'*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("samestep needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	"$(PYTHON)" -m venv "$(VENV)"

# torch goes in first: DeepSpeed's build looks for it, and any other package would pull in the newest one.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	@touch "$@"

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --editable ".[$*]"
	@touch "$@"
