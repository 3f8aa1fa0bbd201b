# h5py, onnxruntime and pycolmap have no wheels for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP ?= $(BIN)/python -m pip
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo install test test-all lint docs reference bench gpu-check

demo: install
	$(BIN)/thirdeye demo

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) install --quiet -e '.[dev]'
	touch $@

# Much of the suite waits for subprocesses, so two single-threaded workers halve its duration.
test: .venv/installed-dev
	$(PYTEST) -m 'not slow'

test-all: .venv/installed-dev
	$(PYTEST)

# Regenerates docs/cli.md and docs/api.md from the help texts and docstrings.
reference: .venv/installed-dev
	$(BIN)/python docs/generate_reference.py

# Builds the manual into build/site. Fails on an outdated reference page, or a broken link or anchor.
docs: .venv/installed-dev
	$(BIN)/python docs/generate_reference.py --check
	$(BIN)/python -m mkdocs build --strict

bench: install
	$(PIP) install --quiet -e '.[bench]'
	$(BIN)/python benchmarks

# docs/gpu.md explains DEVICE and WEIGHTS.
gpu-check: install
	$(if $(WEIGHTS),HF_HUB_CACHE="$(WEIGHTS)") $(BIN)/python benchmarks/gpu_check.py --device $(or $(DEVICE),cuda)

# mypy takes a package's name from its directory, so it runs through a symlink named `thirdeye`.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && ln -s "$(CURDIR)" "$$links/thirdeye" && cd "$$links" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file thirdeye/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p thirdeye; \
	status=$$?; rm -r "$$links"; exit $$status
