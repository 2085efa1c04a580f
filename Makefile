PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint test-slow soak clean

serve: .venv/.runtime
	$(BIN)/loramux serve --config serve_config.yaml

# The test models are too small for threads to help, so two processes take one each.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test-slow: .venv/.clients
	$(BIN)/pytest -m slow

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(SOAK)

clean:
	rm -rf .venv

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "loramux needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Only their packers are used. They need old libraries, and one installs a package named `tests`.
	BUILD_CUDA_EXT=0 $(BIN)/pip install --quiet --no-deps --upgrade --target .venv/quantizers \
		auto-gptq==0.7.1 autoawq==0.2.9
	touch $@ .venv/.runtime

.venv/.clients: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,clients]'
	touch $@
