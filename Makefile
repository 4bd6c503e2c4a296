PYTHON ?= python3
MODEL ?= google/flan-t5-base

# The Python at hand, found before .venv goes on the path.
OWN_PYTHON := $(shell command -v $(PYTHON))
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Ninja would find make's job server in MAKEFLAGS, and complain that it cannot join it.
BUILD := MAKEFLAGS= cmake --build

BUILD_PACKAGES := build-essential libjansson-dev libpcre2-dev
TEST_PACKAGES := libcmocka-dev pkg-config clang clang-format clang-tidy libclang-rt-dev strace
C_FILES = $(shell git ls-files '*.c' '*.h')

.PHONY: wheel demo setup c-tools install test test-c test-python test-device test-gpu bench-gpu gpu-site test-vm test-arm64 test-install test-versions gguf-files fuzz lint lint-c lint-python format bench scenarios scenarios-full clean test-merges test-operators test-scripts

demo: .venv/demo.installed install
	$(BIN)/python examples/demo.py $(MODEL)

setup: .venv/test.installed c-tools
	$(MAKE) --no-print-directory install

c-tools: .venv/build.installed
	tools/packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)

# Two pips must not run at once.
.venv/test.installed: | .venv/build.installed

.venv/bin/pip:
	[ "$$(command -v $(PYTHON))" != /usr/bin/python3 ] || tools/packages.sh python3-venv python3-dev
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q 'pip>=25.1'

.venv/%.installed: pyproject.toml | .venv/bin/pip
	$(BIN)/python -m pip install -q $(PIP_FLAGS) --group $*
	touch $@

install: .venv/demo.installed
	tools/packages.sh $(BUILD_PACKAGES)
	$(BIN)/python -m pip install -q --no-build-isolation -e .

# The C checks run while PyTorch installs, and then in the time that the Python tests leave idle.
test:
	$(MAKE) -j3 --output-sync=target --no-print-directory test-python lint test-c fuzz

# These folders of build/ hold the C tests. Clang 14's ThreadSanitizer is far quicker than GCC 12's.
SANITIZE_address := -DTW_SANITIZE=address,undefined
SANITIZE_thread := -DTW_SANITIZE=thread -DCMAKE_C_COMPILER=clang
SANITIZE_fuzz := -DTW_SANITIZE=fuzzer-no-link,address,undefined -DCMAKE_C_COMPILER=clang
build/%/build.ninja: | c-tools
	cmake -S . -B build/$* -G Ninja -DTW_BUILD_TESTS=ON $(SANITIZE_$*) \
		-DCMAKE_C_FLAGS_RELWITHDEBINFO='-O1 -g1'

test-c: build/address/build.ninja build/thread/build.ninja
	$(BUILD) build/address && ctest --test-dir build/address -j2 --output-on-failure
	$(BUILD) build/thread --target c_tests && ctest --test-dir build/thread -j2 --output-on-failure

# The tests start many processes, so their modules are compiled first. A third worker fills the time
# that two spend waiting for the disk, and leaves no core for PyTorch's or NumPy's threads.
test-python: setup
	$(BIN)/python -m compileall -q python tests/support
	PYTHONPATH=tests $(BIN)/python -c 'import support.adapting'
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder \
		-m 'not vm' --ignore tests/engines

# PyTorch's whole operator database on streamed weights. `make test` runs a sample.
test-operators: setup
	PYTHONPATH=tests $(BIN)/python -m support.operators

# The GPU path on the simulated driver. `make test` runs these among the others.
test-device: setup build/address/build.ninja
	$(BUILD) build/address && ctest --test-dir build/address -L device --output-on-failure
	$(BIN)/python -m pytest -m 'device and not gpu' tests/device

# These fetch nothing. DEPS is a prefix that holds jansson and PCRE2, where the system lacks
# their headers. SIMULATE=1 tries the same steps on the simulated driver.
GPU_SITE := $(CURDIR)/build/gpu/site
GPU_PYTHON := PYTHONPATH="$(GPU_SITE):$$PYTHONPATH" $(OWN_PYTHON)
ifdef DEPS
DEPS_LIBRARIES := $(abspath $(DEPS))/lib:$(abspath $(DEPS))/lib/$(shell $(CC) -print-multiarch)
GPU_PYTHON := CMAKE_PREFIX_PATH="$(abspath $(DEPS))" \
	LD_LIBRARY_PATH="$(DEPS_LIBRARIES)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" $(GPU_PYTHON)
endif

gpu-site:
	$(if $(SIMULATE),,$(OWN_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no CUDA GPU")')
	rm -rf $(GPU_SITE)
	$(GPU_PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation \
		-C build-dir=build/gpu/cmake --target $(GPU_SITE) .

test-gpu: gpu-site
	$(GPU_PYTHON) -m pytest -m '$(if $(SIMULATE),device and not gpu,gpu)' tests/device

GPU_TRIAL := $(if $(SIMULATE),--simulate --width 512 --depth 8 --tokens 8)
bench-gpu: gpu-site
	$(if $(ARGS),,$(GPU_PYTHON) -m bench.gpu_costs $(GPU_TRIAL))
	$(GPU_PYTHON) -m bench.gpu $(GPU_TRIAL) $(ARGS)

# cgroup v2, systemd and an old kernel, in virtual machines.
# This and test-arm64 need Debian on x86-64.
test-vm: setup
	tools/packages.sh qemu-system-x86 busybox-static systemd e2fsprogs
	test -d build/vm/boot || tools/unpack.sh amd64 build/vm linux-image-cloud-amd64
	test -d build/vm-old/boot || tests/vm/old-kernel.sh build/vm-old
	TENSORWEIR_VM_KERNEL=$$(realpath build/vm/boot/vmlinuz-*) \
		TENSORWEIR_VM_OLD_KERNEL=$$(realpath build/vm-old/boot/vmlinuz-*) \
		$(BIN)/python -m pytest -m vm tests/vm

test-arm64:
	tools/packages.sh cmake ninja-build gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	test -d build/arm64/packages/usr || tools/unpack.sh arm64 build/arm64/packages $(filter lib%,$(BUILD_PACKAGES)) libcmocka-dev
	cmake -S . -B build/arm64 -G Ninja -DTW_BUILD_TESTS=ON --toolchain cmake/arm64.cmake
	$(BUILD) build/arm64 && ctest --test-dir build/arm64 -j2 --output-on-failure

# The portable wheel, in dist/. This needs Debian or Ubuntu. GLIBC=2.28 reaches the oldest systems
# that PyTorch does, and needs micromamba.
wheel:
	tools/packages.sh $(BUILD_PACKAGES)
	PYTHON=$(OWN_PYTHON) tools/wheel.sh dist

test-install:
	tools/packages.sh $(BUILD_PACKAGES)
	PYTHON=$(PYTHON) tools/check-install.sh

# Each environment takes several GB.
VERSIONED_TESTS := architectures files weights lifecycle adapters saving offload stream auto
test-versions: test-oldest test-newest
test-oldest test-newest: test-%:
	tools/packages.sh $(BUILD_PACKAGES)
	$(PYTHON) -m venv build/$*
	build/$*/bin/pip install -q 'pip>=25.1'
	build/$*/bin/pip install -q --no-compile --group $* --group any-version -C build-dir= .
	build/$*/bin/python -m pytest $(VERSIONED_TESTS:%=tests/python/test_%.py)

# Renews tests/data/gguf. LLAMA_CPP is a folder with llama.cpp's programs; by default micromamba
# fetches conda-forge's.
LLAMA_CPP ?= build/llama.cpp/bin
build/llama.cpp/bin:
	micromamba create -y -q -p $(CURDIR)/build/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'
gguf-files: setup | $(LLAMA_CPP)
	PYTHONPATH=tests $(BIN)/python -m support.llama_cpp $(LLAMA_CPP)

# Every option of peft on every architecture. `make test` runs a seeded sample.
test-merges: setup
	TENSORWEIR_WHOLE_SWEEP=1 $(BIN)/python -m pytest -n 2 tests/python/test_convert_sweep.py

# Every way in which a script loads 1 GiB, and every call that it makes. `make test` runs a sample.
test-scripts: setup
	TENSORWEIR_WHOLE_SWEEP=1 $(BIN)/python -m pytest tests/python/test_auto_scripts_limit.py tests/python/test_script_calls.py tests/python/test_docs.py

# Each parser under libFuzzer. For a long run: make fuzz FUZZ_SECONDS=3600
FUZZ_SECONDS ?= 5
fuzz: build/fuzz/build.ninja
	$(BUILD) build/fuzz --target fuzzers
	$(BIN)/python -m tests.fuzz build/fuzz $(FUZZ_SECONDS)

lint: lint-c lint-python

# One file a process: given several, clang-tidy 14 misreads va_start in all but the first.
lint-c: build/address/build.ninja
	clang-format --dry-run -Werror $(C_FILES)
	echo $(filter %.c,$(C_FILES)) | nice xargs -n 1 -P $(shell nproc) clang-tidy --quiet -p build/address

lint-python: setup
	ruff format --check .
	ruff check .
	mypy
	$(BIN)/python tools/check_layers.py

format:
	clang-format -i $(C_FILES)
	ruff format .

bench: setup
	$(MAKE) --no-print-directory .venv/bench.installed
	$(BIN)/python -m bench

scenarios: setup
	PYTHONPATH=tests $(BIN)/python -m scenarios

scenarios-full: setup
	PYTHONPATH=tests $(BIN)/python -m scenarios --full

include tests/engines/engines.mk

clean:
	rm -rf build dist .venv
