# Each target sets up what it needs in .venv. `make help` lists the targets.
# To use a virtual environment of your own and install nothing: make test USE_VENV=path/to/it

PYTHON ?= python3
WORKERS ?= 2
TORCH_VENVS ?= .venv-torch-2.11.0 .venv-torch-2.13.0 .venv-torch-2.14.1
WARNINGS := -Wall -Wextra -Wshadow -Werror

EXTENSION := python/gradwire/_C.abi3.so
C_FILES := $(shell find csrc tests -name '*.[ch]' -o -name '*.cu')

ifdef USE_VENV
BIN := $(USE_VENV)/bin
COMPILE := $(BIN)/python setup.py --quiet build_ext --inplace
export PYTHONPATH := $(CURDIR)/python
else
BIN := .venv/bin
COMPILE := $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
RUN_SETUP := .venv/run.installed
DEV_SETUP := .venv/dev.installed
endif

# Tests start a thousand processes, and without bytecode each compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest
PYTHON_HEADERS = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: help setup build demo lint lint-python lint-c format benchmark clean
.PHONY: test test-slow test-pretrained test-install test-versions test-emulated test-gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-18s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(DEV_SETUP) ## Install what the tests and the linters need

build: $(EXTENSION) ## Compile the extension in place

demo: build ## Send AlexNet's activation to a second process and compare gradients
	$(BIN)/python -m gradwire demo

test: $(DEV_SETUP) build ## Run the default suite; ARGS goes to pytest
	$(PYTEST) -n $(WORKERS) --dist worksteal $(ARGS)

.PHONY: test-quick
# The checks of the layout, and then a fast file or two for each package.
QUICK_TESTS := test_import_directions.py test_contract.py test_c_layout.py private_torch \
    compatibility/test_golden_files.py compatibility/test_public_api.py robustness/test_limits.py \
    format/test_files_and_buffers.py codecs/test_lossless_codecs.py codecs/test_lossy_codecs.py \
    objects/test_object_trees.py replay/test_loaded_graphs.py capture/test_reported_cases.py \
    capture/test_custom_functions.py capture/test_graph_refusals.py messages/test_cuts.py \
    messages/test_replies.py transport/test_link_framing.py links/test_link_gradients.py \
    sessions/test_session_rules.py remote_tensors/test_remote_tensors.py \
    serving/test_training_loops.py offload/test_moving.py cuda/test_device_placement.py \
    stages/test_stage_files.py checkpoints/test_checkpoint_failures.py describe/test_table.py \
    describe/test_module_of.py diff/test_replay.py plan/test_plan.py cli/test_command_line.py

test-quick: $(DEV_SETUP) build ## Run a few tests of each package, in about a minute
	$(PYTEST) -n $(WORKERS) --dist worksteal $(addprefix tests/,$(QUICK_TESTS)) $(ARGS)

.PHONY: build-sanitized test-sanitized fuzz
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
WRAPPED := -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free
SANITIZED_TESTS := tests/robustness tests/compatibility tests/format tests/objects tests/messages \
    tests/codecs/test_coded_blocks.py tests/capture/test_native_programs.py \
    tests/diff/test_replay.py tests/capture/test_custom_functions.py \
    tests/transport/test_link_framing.py \
    tests/remote_tensors/test_remote_tensors.py tests/serving/test_training_loops.py \
    tests/offload/test_worker_tensors.py

# It writes nothing outside its folder, so that it can run beside the ordinary build.
build-sanitized: $(DEV_SETUP)
	mkdir -p $(SANITIZED)
	$(CC) -fPIC -c tests/c/failing_allocator.c -o $(SANITIZED)/failing_allocator.o
	CFLAGS="-g $(SANITIZERS)" LDFLAGS="$(SANITIZERS) $(WRAPPED) $(SANITIZED)/failing_allocator.o" \
	    $(BIN)/python setup.py --quiet egg_info --egg-base $(SANITIZED) \
	    build --build-base $(SANITIZED) --build-lib $(SANITIZED)/site

# Python and torch are not instrumented, so the runtime is preloaded, and libstdc++ with it for
# torch's exceptions. They do not free all at exit, so the tests count leaks themselves.
test-sanitized: build-sanitized ## Run the extension's tests under ASan and UBSan, and fail its allocations
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" PYTHONMALLOC=malloc \
	    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:suppressions=$(CURDIR)/tests/c/asan.supp \
	    PYTHONPATH=$(CURDIR)/$(SANITIZED)/site $(PYTEST) -n $(WORKERS) --dist worksteal --capture=sys \
	    -m "not (slow or unsanitized)" $(SANITIZED_TESTS) $(ARGS)

# On Debian: apt-get install clang libclang-rt-dev
fuzz: $(DEV_SETUP) ## Run each libFuzzer target for ten minutes; needs clang
	$(BIN)/python tests/fuzz/fuzz_targets.py $(ARGS)

test-slow: $(DEV_SETUP) build ## Run the tests that take minutes or several GiB
	$(PYTEST) -m slow $(ARGS)

# On Debian: apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross mmdebstrap
test-emulated: $(DEV_SETUP) build ## Run tests on emulated Arm and older x86 processors; downloads 3 GB
	$(PYTEST) -m emulated tests/codecs/test_kernels.py tests/distribution/test_arm.py $(ARGS)

.PHONY: check-macos
MACOS := build/macos
MACOS_LINK = $(BIN)/python -m ziglang cc -target aarch64-macos -shared $(WARNINGS) -std=c11 -O2 \
    -ffp-contract=off -fvisibility=hidden -DPy_LIMITED_API=0x030B0000 -D_GNU_SOURCE=1 -Icsrc \
    -isystem $(MACOS)/include $(filter csrc/%.c,$(C_FILES)) -ldl -lm

# Python's own symbols are found when it loads the extension, so the first link lets any be missing.
# The second lets none, and may complain only of Python's.
check-macos: $(DEV_SETUP) ## Compile and link the extension for macOS on Arm; it is not run
	rm -rf $(MACOS) && mkdir -p $(MACOS)
	cp -RL $(PYTHON_HEADERS) $(MACOS)/include
	cp tests/c/macos/pyconfig.h $(MACOS)/include
	$(MACOS_LINK) -undefined dynamic_lookup -o $(MACOS)/_C.abi3.so
	$(MACOS_LINK) -o $(MACOS)/strict.so 2>&1 | grep 'undefined symbol' >$(MACOS)/missing.txt
	! grep -v 'undefined symbol: __\?Py' $(MACOS)/missing.txt

.PHONY: test-browser
# On Debian: apt-get install chromium chromium-driver graphviz
test-browser: $(DEV_SETUP) build ## Try the page of a description in Chromium
	$(PYTEST) -m browser tests/describe/test_page_in_browser.py $(ARGS)

.PHONY: test-examples test-namespaces
test-examples: $(DEV_SETUP) build ## Install what examples/ need, and run them
	$(BIN)/pip install --quiet ray scikit-learn
	$(PYTEST) -m examples tests/links tests/serving $(ARGS)

test-namespaces: $(DEV_SETUP) build ## Cut the network between two namespaces; needs root and iproute2
	$(PYTEST) -m namespaces tests/transport $(ARGS)

# In a folder of its own, because it is large and pins the versions of other packages.
.PHONY: test-tensorflow
test-tensorflow: $(DEV_SETUP) build ## Install TensorFlow apart from the rest, and run its tests
	test -d build/tensorflow || $(BIN)/pip install --quiet --target build/tensorflow tensorflow
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/build/tensorflow \
	    $(PYTEST) -m tensorflow tests/stages/test_tensorflow.py $(ARGS)

test-gpu: $(DEV_SETUP) build ## Run the tests and the benchmark that need an NVIDIA GPU
	$(PYTEST) -m gpu tests/cuda $(ARGS)
	$(BIN)/python -m benchmarks gpu

test-pretrained: $(DEV_SETUP) build ## Send published models; downloads about 1.4 GB
	$(PYTEST) -m pretrained $(ARGS)

test-install: $(DEV_SETUP) build ## Install from a wheel and from a git URL, and run the demo
	$(PYTEST) -m install $(ARGS)

test-versions: export PYTHONPATH := $(CURDIR)/build/versions/site
test-versions: $(DEV_SETUP) $(TORCH_VENVS) ## Run one wheel on each torch, and cross-load files
	rm -rf build/versions
	$(BIN)/python -m build --outdir build/versions
	$(BIN)/pip install --quiet --no-deps --target build/versions/site build/versions/*.whl
	set -e; for action in write read; do for venv in $(TORCH_VENVS); do \
	    $$venv/bin/python tests/distribution/cross_load.py $$action build/versions/files; done; done
	set -e; for venv in $(TORCH_VENVS); do $$venv/bin/python -m pytest -n $(WORKERS) $(ARGS); done

lint: lint-python lint-c docs ## Check the style, the types and the manual's links

lint-python: $(DEV_SETUP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-c: $(DEV_SETUP)
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P $(WORKERS) -I FILE \
	    $(BIN)/clang-tidy --quiet FILE -- -std=c11 $(WARNINGS) -Icsrc -isystem $(PYTHON_HEADERS) \
	    -DPy_LIMITED_API=0x030B0000 -D_GNU_SOURCE=1

format: $(DEV_SETUP) ## Rewrite the sources in the project's style
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FILES)

.PHONY: docs
# mkdocstrings formats signatures with the ruff that it finds on the path.
docs: $(DEV_SETUP) ## Build the manual into build/site; a broken link fails it
	mkdir -p build/manual
	ln -sf $(addprefix ../../,README.md CHANGELOG.md CONTRIBUTING.md docs examples) build/manual
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build

benchmark: $(DEV_SETUP) build ## Time gradwire beside its peers; ARGS=--write updates the docs
	$(BIN)/pip install --quiet scikit-learn torchlens $$($(BIN)/pip freeze | grep '^torch==')
	$(BIN)/pip install --quiet --no-deps rgpu==0.1.1
	$(BIN)/python -m benchmarks $(ARGS)

clean: ## Remove what was built, and keep .venv
	rm -rf build dist python/*.egg-info $(EXTENSION)

# The folders are prerequisites too, so that removing a source file rebuilds.
$(EXTENSION): $(shell find csrc) setup.py pyproject.toml $(RUN_SETUP)
	CFLAGS="$(WARNINGS) $(CFLAGS)" $(COMPILE)
	touch $@

.venv/run.installed: requirements/run.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --requirement $<
	touch $@

.venv/dev.installed: requirements/dev.txt requirements/test.txt .venv/run.installed
	.venv/bin/pip install --quiet --requirement $<
	touch $@

.venv-torch-%: requirements/test.txt
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==$* --requirement $< || { rm -rf $@; false; }
	touch $@
