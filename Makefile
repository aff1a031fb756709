PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)
NATIVE := $(wildcard worker/kvferry_worker/copying/*.[ch])
RELEASED_PROTOCOL := tests/release/protocol.binpb
QUICK := -m 'not needs and not slow' --numprocesses 2 --dist worksteal
ON_GPU := $(QUICK) tests/cuda tests/peers/test_crossing.py \
	tests/service/test_attach.py tests/service/test_holding.py tests/service/test_transfers.py

.PHONY: demo test test-peers test-packaging test-cuda test-vllm test-oldest
.PHONY: test-newest gpu bench lint format proto release clean

demo: $(VENV)/installed
	$(BIN)/kvferry demo

test: $(VENV)/installed
	$(BIN)/pytest $(QUICK)

# The tests that take long, or run Docker, Prometheus or grpcurl. One whose program is missing is skipped.
test-peers: $(VENV)/installed
	$(BIN)/pytest -m 'needs or slow' --ignore tests/vllm --ignore tests/release

# Builds the distributions and installs them, so it needs a package index.
test-packaging: $(VENV)/installed
	$(BIN)/pytest tests/release/test_packaging.py

# They are skipped unless VLLM_ENV names an environment with vLLM and this checkout.
test-vllm: $(VENV)/installed
	$(BIN)/pytest tests/vllm

# The suites of pools and transfers again, in CUDA memory: here with a stand-in for the driver.
test-cuda: $(VENV)/cuda-installed
	$(BIN)/pytest --cuda=stand-in $(ON_GPU)

# At the lowest versions that pyproject.toml allows.
test-oldest:
	$(MAKE) test test-cuda VENV=.tools/oldest CONSTRAINTS=.tools/floors.txt

# On the newest Python, from conda-forge.
test-newest: .tools/python
	$(MAKE) test VENV=.tools/newest CONSTRAINTS=.tools/newest.txt PYTHON=$</bin/python

gpu: $(VENV)/cuda-installed
	$(BIN)/pip install --quiet torch
	$(BIN)/pytest --cuda=real $(ON_GPU) --numprocesses 0
	$(BIN)/kvferry bench --gpu 0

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
	rm -rf .venv .tools build kvferry.egg-info worker/kvferry_worker/copying/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvferry needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(CONSTRAINTS) $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	touch $@

$(VENV)/lint-installed: $(VENV)/installed
	$(INSTALL) --editable '.[lint]'
	touch $@

$(VENV)/cuda-installed: $(VENV)/installed
	$(INSTALL) --editable '.[cuda]' nvidia-cuda-runtime
	touch $@

.tools/floors.txt: pyproject.toml
	mkdir -p .tools
	grep -oP '"\K[\w-]+(\[\w+\])?>=[\d.]+' $< | sed -E 's/(\[.*\])?>=/==/' > $@

# The versions of these two that Python 3.11 can have are not built for the newest.
.tools/newest.txt: constraints.txt
	grep -vE '^(contourpy|numpy)=' $< > $@

.tools/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge python=3.15
