PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
# A compiler takes about 1.5 GB on torch's headers.
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count(), 8))")

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find examples include src tests -name '*.cpp' -o -name '*.h')
INSTALL = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
INSTALL_FXX = $(INSTALL) --no-build-isolation --no-deps -C build-dir=$(BUILD) --editable .

.PHONY: build build-tests test test-all test-cuda test-matrix test-packages demo bench sanitize \
  fuzz lint lint-all format clean

build: $(VENV)/.requirements
	@echo "Compiling fxx; the first time takes a few minutes."
	$(INSTALL_FXX) -C cmake.define.FXX_TESTS=OFF

build-tests: $(VENV)/.requirements
	@echo "Compiling fxx and its C++ tests; the first time takes a few minutes."
	$(INSTALL_FXX) -C cmake.define.FXX_TESTS=ON

test: build-tests
	$(BUILD)/tests/cpp/fxx_tests --gtest_brief=1
	$(BUILD)/tests/cpp/fxx_api_tests --gtest_brief=1
	$(VENV)/bin/python -m pytest -q tests/python --numprocesses $(JOBS) --dist worksteal \
	  --max-worker-restart 0 $(PYTEST_FLAGS)

test-all: PYTEST_FLAGS = --whole-sweeps
test-all: test

# Besides the usual setup: the other supported Pythons, with the oldest and the newest torch.
MATRIX ?= 3.12/2.11 3.12/2.13 3.13/2.16 3.14/2.15

test-matrix: test $(addprefix test-on-,$(subst /,-torch-,$(MATRIX)))

test-on-%:
	$(MAKE) test PYTHON=python$(word 1,$(subst -torch-, ,$*)) TORCH=$(word 2,$(subst -torch-, ,$*)) \
	  VENV=$(BUILD)/matrix/$*/venv BUILD=$(BUILD)/matrix/$*/build

test-packages: $(VENV)/.requirements
	PYTHON=$(PYTHON) tools/test_packages.sh

demo: build
	$(VENV)/bin/python examples/demo.py

# INSTALLED names a Python that has fxx already. Nothing is then built or downloaded.
RUN = $(or $(INSTALLED),$(VENV)/bin/python)

test-cuda: $(if $(INSTALLED),,build)
	@$(RUN) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	$(RUN) -m pytest -q tests/python/cuda tests/python/test_devices.py --numprocesses $(JOBS) \
	  --dist worksteal $(PYTEST_FLAGS)

bench: $(if $(INSTALLED),,build)
	$(if $(INSTALLED),,$(INSTALL) --requirement benchmarks/requirements.txt)
	PYTHONPATH=examples $(RUN) benchmarks/run.py $(SECTIONS)

SANITIZE = $(abspath $(BUILD))/sanitize
OWNERSHIP_TESTS = $(addprefix tests/python/,stress fx/test_graph.py fx/test_graph_module.py \
  export/test_module.py export/test_model_state.py export/test_files.py compile/test_api.py \
  compile/test_effects.py compile/test_segments.py compile/test_stale.py compile/test_dynamic.py \
  compile/test_subgraphs.py fx/test_make_fx.py export/test_subclasses.py \
  lower/test_lowered_module.py lower/test_kernels.py)
SITE_PACKAGES = $(shell $(VENV)/bin/python -c "import site; print(site.getsitepackages()[0])")

# Python is not built with the sanitizers, and never frees all that it has. Without `site`, it does
# not find the usual build of fxx.
sanitize: $(VENV)/.requirements
	cmake -S . -B $(SANITIZE) -G Ninja -DFXX_SANITIZE=ON -DFXX_TESTS=ON \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	cmake --build $(SANITIZE) --target _C fxx_tests fxx_api_tests
	$(SANITIZE)/tests/cpp/fxx_tests --gtest_brief=1
	$(SANITIZE)/tests/cpp/fxx_api_tests --gtest_brief=1
	rm -rf $(SANITIZE)/site && mkdir $(SANITIZE)/site && cp -r python/fxx $(SANITIZE)/site
	cp $(SANITIZE)/_C.*.so $(SANITIZE)/_build_info.py $(SANITIZE)/site/fxx
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
	  PYTHONPATH=$(SANITIZE)/site:$(SITE_PACKAGES) \
	  $(VENV)/bin/python -S -m pytest -q --capture=sys $(OWNERSHIP_TESTS)

# It needs Clang 16 or later with its runtime libraries.
CLANG ?= clang++
FUZZ_SECONDS ?= 300
FUZZ = $(BUILD)/fuzz

fuzz: $(VENV)/.requirements
	cmake -S . -B $(FUZZ) -G Ninja -DFXX_FUZZ=ON -DCMAKE_CXX_COMPILER=$(CLANG) \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	cmake --build $(FUZZ) --target archive_fuzzer expression_fuzzer
	mkdir -p $(FUZZ)/archive $(FUZZ)/expression
	split -l 1 --filter='tr -d "\n" > $$FILE' tests/fuzz/expressions.txt $(FUZZ)/expression/
	cp tests/archives/*.pt2 $(FUZZ)/archive
	for file in tests/archives/*.pt2; do $(VENV)/bin/python -m zipfile -e $$file $(FUZZ)/archive; done
	for name in archive expression; do \
	  ASAN_OPTIONS=detect_leaks=0 $(FUZZ)/tests/fuzz/$${name}_fuzzer $(FUZZ)/$$name -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
	    -artifact_prefix=$(FUZZ)/ || exit; \
	done

lint: build-tests
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	$(VENV)/bin/python tools/layers.py
	$(VENV)/bin/python tools/cycles.py
	$(VENV)/bin/python tools/tidy.py $(BUILD) --jobs $(JOBS) $(TIDY_FLAGS)

lint-all: TIDY_FLAGS = --dependents
lint-all: lint

format: $(VENV)/.requirements
	@clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

clean:
	rm -rf $(BUILD) $(VENV)

$(VENV)/.requirements: requirements-dev.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing torch and the other requirements; the first time downloads about 3 GB."
ifdef TORCH
	sed -e 's/^torch==.*/torch==$(TORCH).*/' -e 's/^torchvision==.*/torchvision/' $< > $@.txt
	$(INSTALL) --requirement $@.txt
else
	$(INSTALL) --requirement $<
endif
	touch $@
