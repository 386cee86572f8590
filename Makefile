# onnxruntime has no wheels for Python 3.15, nor for 3.14 on Intel Macs.
VERSIONS := $(if $(findstring Darwin x86_64,$(shell uname -sm)),,3.14) 3.13
# make discards the output of a shell that exits with 127, as a missing last version would cause.
PYTHON ?= $(firstword $(shell for v in $(VERSIONS); do python$$v -c '' 2>/dev/null && echo python$$v; done; true))
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# uv unpacks PyTorch's 6 GB in half of pip's time.
UV_PIP := $(BIN)/uv pip install --quiet --system-certs --python $(VENV)
# The tests start hundreds of commands, so bytecode is cached. glibc keeps freed memory, because
# requesting it from the kernel again takes a tenth of the tests' time.
PYTEST := PYTHONDONTWRITEBYTECODE= MALLOC_TOP_PAD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432 \
	OMP_NUM_THREADS=1 $(BIN)/pytest

define NO_PYTHON
lmic-edge needs Python 3.13 or 3.14, because onnxruntime has no build for 3.15, and neither is on PATH.
Install one beside your present Python, and run make again:
  Debian 13, Raspberry Pi OS Trixie:  sudo apt install python3-venv
  macOS:                              brew install python@3.13
  any system, with uv:                uv python install 3.13
To use an interpreter that is not on PATH, add PYTHON=/path/to/python
endef

.PHONY: demo test test-quick test-vm test-arm lint bench install uninstall

demo: $(VENV)/.core
	$(BIN)/lmic-edge demo $(if $(AUDIO),"$(AUDIO)")

# Some tests wait on real time, so one worker more than there are cores keeps them all busy.
test: $(VENV)/.dev
	$(PYTEST) -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --dist worksteal -rs -m "not hardware"

test-quick: $(VENV)/.test
	$(PYTEST) -n auto --dist worksteal --quick -m "not hardware and not slow"

# Run as root. ONLY selects scenarios by name, and MIRROR a Debian mirror other than apt's.
test-vm: $(VENV)/.test
	tests/install-packages.sh tests/vm/debian-packages.txt
	$(PYTEST) -n 2 --dist loadscope -v -rP --durations=0 \
		tests/vm/scenarios.py $(if $(ONLY),-k "$(ONLY)")

# Run as root on x86-64. ONLY and MIRROR are as for test-vm.
test-arm: $(VENV)/.test
	tests/install-packages.sh tests/arm/debian-packages.txt
	$(PYTEST) -v -rP --durations=0 tests/arm/scenarios.py $(if $(ONLY),-k "$(ONLY)")

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# CORPUS is a directory of speech. LENSLESS_PYTHON, if set, is a Python that has the peer installed.
# OPENBLAS_THREAD_TIMEOUT keeps idle BLAS threads from spinning, as the command does for itself.
bench: $(VENV)/.dev
	$(if $(CORPUS),,$(error usage: make bench CORPUS=directory [LENSLESS_PYTHON=path]))
	$(BIN)/python -m benchmarks.commands "$(CORPUS)"
	OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/python -m benchmarks.stages "$(CORPUS)" $(if $(LENSLESS_PYTHON),--lensless-python "$(LENSLESS_PYTHON)")
	$(BIN)/python -m benchmarks.codec_speed
	$(BIN)/python -m benchmarks.admm
	$(BIN)/python -m benchmarks.decoding "$(CORPUS)"
	$(BIN)/python -m benchmarks.link "$(CORPUS)" --seeds 5 --clip-seeds 0 --minutes 1

install uninstall:
	DESTDIR="$(DESTDIR)" firmware/install.sh $@

$(VENV)/.core: pyproject.toml
	$(if $(PYTHON),,$(error $(NO_PYTHON)))
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[ui]'
	touch $@

# The camera tests run picamera2 over a fake libcamera. With PYPI set, lgpio builds its own C library.
$(VENV)/.test: $(VENV)/.core tests/debian-packages.txt
	tests/install-packages.sh tests/debian-packages.txt
	$(PIP) uv
	PYPI=1 $(UV_PIP) --editable '.[test]'
	$(UV_PIP) --no-deps picamera2==0.3.38
	touch $@

# The audit reads Resemblyzer's weights, and needs none of its dependencies.
$(VENV)/.dev: $(VENV)/.test
	$(UV_PIP) --editable '.[dev]'
	$(UV_PIP) --no-deps resemblyzer==0.1.4
	touch $@
