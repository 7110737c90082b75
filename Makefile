PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check install bench docs

# Trains four methods on scikit-learn's digits, compares them, and writes a report and the exported models.
demo: install
	$(BIN)/bayesian-layers run --out runs/demo

# Two processes of one thread each: the tests spend their time tracing, which threads do not speed up.
test: check
	PATH="$(CURDIR)/$(BIN):$$PATH" TF_CPP_MIN_LOG_LEVEL=3 TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 pytest -q -n 2 --dist worksteal

docs: install
	$(BIN)/mkdocs build --strict

check: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Times this package beside its peers, which get an environment of their own. Run nothing else meanwhile.
bench: install .venv-peers/installed
	$(BIN)/python benchmarks/speed/compare.py .venv-peers/bin/python
	$(BIN)/python benchmarks/speed/scale.py

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-peers/installed: .venv/installed
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet $$($(BIN)/pip freeze | grep -iE '^(tensorflow|keras)==') \
		"tensorflow-probability[tf]" setuptools edward2==0.0.2 keras-proba==0.1.0
	touch $@
