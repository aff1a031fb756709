PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)
NATIVE := $(wildcard worker/kvferry_worker/copy/cpu/*.[ch])
RELEASED_PROTOCOL := tests/release/protocol.binpb
RELEASED_COMMIT := de47a3c
UNMARKED := -m 'not needs and not slow'
QUICK := $(UNMARKED) --numprocesses 2 --dist worksteal
# The tests of one file share their engines or containers.
BY_FILE := --numprocesses 2 --dist loadfile
# The tests that depend most on the versions of Python and of the libraries.
LIBRARY_TESTS := $(addprefix tests/,common leader worker objects events release cli test_docs.py \
	service/test_grpc.py service/test_access.py service/test_transfers.py)
CUDA_TESTS = $(GPU_TESTS_cuda) $(GPU_TESTS_attach) $(GPU_TESTS_transfers)
# `make test TESTS=tests/disk` runs only those tests.
TESTS :=

# The tests that run in CUDA memory, in three parts.
GPU_TESTS_cuda := tests/cuda
GPU_TESTS_attach := $(addprefix tests/service/,test_attach.py test_cuda_gate.py test_releasing.py)
GPU_TESTS_transfers := tests/service/test_transfers.py tests/peers/test_transfers.py
GPU_TEST_STEPS := gpu-test-cuda gpu-test-attach gpu-test-transfers
GPU_WHEELS ?= .tools/gpu-wheels
GPU_VENV ?= .tools/gpu
GPU_PYTHON_VERSION ?= 3.12
# With stand-in, `make gpu` can be rehearsed on a machine that has no GPU.
GPU_DRIVER ?= real

.PHONY: demo test test-peers test-packaging test-cuda test-vllm test-vllm-all
.PHONY: test-sglang test-sglang-all test-kubernetes test-released
.PHONY: test-oldest test-oldest-all test-newest test-newest-all
.PHONY: bench lint format proto release clean
.PHONY: gpu gpu-wheels gpu-install gpu-bench $(GPU_TEST_STEPS)

demo: $(VENV)/installed
	$(BIN)/kvferry demo

test: $(VENV)/installed
	$(BIN)/pytest $(QUICK) $(TESTS)

# The tests that take long, or run Docker, MinIO, Prometheus or grpcurl. One whose program is
# missing is skipped.
test-peers: $(VENV)/installed
	$(BIN)/pytest -m 'needs or slow' --ignore tests/vllm --ignore tests/sglang --ignore tests/release \
		--ignore tests/kubernetes $(BY_FILE)

# These need a throw-away cluster of one node; tests/kubernetes/conftest.py says what else.
test-kubernetes: $(VENV)/installed
	$(BIN)/pytest tests/kubernetes

# Mixes the first release's client and daemons with today's. It needs the repository's history.
# If VLLM_ENV has vLLM 0.33, that release's connector runs too.
test-released: $(VENV)/installed .tools/released/.venv/installed
	RELEASED_PYTHON=$(CURDIR)/.tools/released/.venv/bin/python $(BIN)/pytest \
		tests/release/test_mixed_versions.py tests/release/test_released_connector.py

# Builds the distributions and installs them, so it needs a package index.
test-packaging: $(VENV)/lint-installed $(VENV)/cuda-installed
	$(BIN)/pytest tests/release/test_packaging.py tests/release/test_gpu_server.py

# They are skipped unless VLLM_ENV names an environment with vLLM and this checkout.
test-vllm: $(VENV)/installed
	$(BIN)/pytest tests/vllm -m 'not matrix' $(BY_FILE)

# Every test and model family, in each of the environments that VLLM_ENVS lists.
test-vllm-all: $(VENV)/installed
	$(if $(VLLM_ENVS),,$(error name one environment for each version of vLLM in VLLM_ENVS))
	for each in $(VLLM_ENVS); do VLLM_ENV=$$each $(BIN)/pytest tests/vllm $(BY_FILE) || exit; done

# These run in SGLANG_ENV, an environment with SGLang and with this checkout's test extra.
test-sglang test-sglang-all:
	$(if $(SGLANG_ENV),,$(error name an environment that has SGLang in SGLANG_ENV))
	$(SGLANG_ENV)/bin/python -m pytest tests/sglang $(if $(filter %-all,$@),,-m 'not matrix')

# The suites of pools and transfers again, in CUDA memory: here with a stand-in for the driver.
test-cuda: $(VENV)/cuda-installed
	$(BIN)/pytest --cuda=stand-in $(QUICK) $(CUDA_TESTS)

test-oldest test-newest: SELECTION = TESTS='$(LIBRARY_TESTS)' CUDA_TESTS=$(GPU_TESTS_cuda)

# At the lowest versions that pyproject.toml allows.
test-oldest test-oldest-all:
	$(MAKE) test test-cuda $(SELECTION) VENV=.tools/oldest CONSTRAINTS=.tools/floors.txt

# On the newest Python, from conda-forge.
test-newest test-newest-all: .tools/python
	$(MAKE) test $(SELECTION) VENV=.tools/newest CONSTRAINTS=.tools/newest.txt PYTHON=$</bin/python

# This is the only step for a GPU server that needs a package index, and it can run on any machine.
gpu-wheels: | $(BIN)/pip
	$(BIN)/python scripts/gpu-environment fetch $(GPU_WHEELS) $(GPU_PYTHON_VERSION)

# These run on the server, with the numpy, cuda-bindings and torch that PYTHON has. Each step can
# also be run alone.
gpu: $(GPU_TEST_STEPS) gpu-bench

gpu-install: $(GPU_VENV)/installed

# The server's own pytest plugins are kept out, since they were installed for another pytest.
$(GPU_TEST_STEPS): gpu-test-%: gpu-install
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_VENV)/bin/pytest -p pytest_timeout \
		--cuda=$(GPU_DRIVER) $(UNMARKED) $(GPU_TESTS_$*)

gpu-bench: gpu-install
ifeq ($(GPU_DRIVER),stand-in)
	$(GPU_VENV)/bin/python -m tests.cuda.stand_in $(GPU_VENV)/bin/kvferry bench --gpu 0 --quick
else
	$(GPU_VENV)/bin/kvferry bench --gpu 0
endif

bench: $(VENV)/installed
	$(BIN)/kvferry bench

lint: $(VENV)/lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against $(RELEASED_PROTOCOL)
	PYTHON=$(PYTHON) scripts/generate-protocol --check

format: $(VENV)/lint-installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

proto:
	PYTHON=$(PYTHON) scripts/generate-protocol

# Records what has been added to the protocol, the public surface and the disk formats.
release: lint
	$(BIN)/buf build proto --exclude-source-info --output $(RELEASED_PROTOCOL)
	$(BIN)/python -m tests.release

clean:
	rm -rf .venv .tools build kvferry.egg-info worker/kvferry_worker/copy/cpu/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvferry needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml common/kvferry/__init__.py $(CONSTRAINTS) $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	touch $@

$(VENV)/lint-installed: $(VENV)/installed
	$(INSTALL) --editable '.[lint]'
	touch $@

$(VENV)/cuda-installed: $(VENV)/installed
	$(INSTALL) --editable '.[cuda]' nvidia-cuda-runtime
	touch $@

$(GPU_VENV)/installed: scripts/gpu-environment $(NATIVE) $(wildcard $(GPU_WHEELS)/*.whl)
	$(PYTHON) scripts/gpu-environment install $(GPU_WHEELS) $(GPU_VENV)
	touch $@

.tools/floors.txt: pyproject.toml
	mkdir -p .tools
	grep -oP '"\K[\w-]+(\[\w+\])?>=[\d.]+' $< | sed -E 's/(\[.*\])?>=/==/' > $@

# The versions of these two that Python 3.11 can have are not built for the newest.
.tools/newest.txt: constraints.txt
	grep -vE '^(contourpy|numpy)=' $< > $@

.tools/released/.venv/installed:
	mkdir -p .tools/released
	git archive $(RELEASED_COMMIT) | tar --extract --directory .tools/released
	$(MAKE) --directory .tools/released .venv/installed

.tools/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge python=3.15
