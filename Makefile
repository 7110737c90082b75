PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
CORE_TESTS := tests/model tests/export/test_saved_model.py \
	$(addprefix tests/layers/,test_kl.py test_layer_contract.py test_layers.py)
FLOORS := $(shell sed -nE 's/^ *"(tensorflow|keras|numpy)>=([0-9.]+).*/\1==\2/p' setup.py)

# Where it is installed (Debian's libtcmalloc-minimal4), tcmalloc builds and optimises graphs faster than glibc's malloc.
TCMALLOC := $(wildcard /usr/lib/$(shell uname -m)-linux-gnu/libtcmalloc_minimal.so.4)

# Two processes of one thread each: the tests spend their time tracing, which threads do not speed up.
pytest = PATH="$(CURDIR)/$(1)/bin:$$PATH" TF_CPP_MIN_LOG_LEVEL=3 TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(addprefix LD_PRELOAD=,$(TCMALLOC)) \
	python -m pytest -q -n 2 --dist worksteal

site_packages = $(1)/bin/python -c "import site; print(site.getsitepackages()[0])"

.PHONY: demo test test-floors test-hub check install bench bench-tables check-estimators docs

# Trains four methods on scikit-learn's digits, compares them also on letters and rotated digits, and writes a report.
demo: install
	$(BIN)/bayesian-layers run --out runs/demo

# pip and the checks use one core each, so the two environments are set up side by side.
test:
	$(MAKE) --no-print-directory --jobs 2 check .venv-floors/installed .venv-hub/installed
	$(call pytest,.venv)
	$(MAKE) --no-print-directory test-floors test-hub

# The core and export tests, with the oldest TensorFlow, Keras and NumPy that setup.py allows.
test-floors: .venv-floors/installed
	$(call pytest,.venv-floors) $(CORE_TESTS) -m "not newest_only"

# The tests of pretrained backbones. KerasHub may need an older Keras than the rest are tested on.
test-hub: .venv-hub/installed
	$(call pytest,.venv-hub) tests/hub

docs: install
	$(BIN)/mkdocs build --strict

check: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Times this package beside its peers, which get an environment of their own. Run nothing else meanwhile.
bench: install .venv-peers/installed .venv-tables/installed
	$(BIN)/python benchmarks/speed/compare.py .venv-peers/bin/python
	$(BIN)/python benchmarks/speed/scale.py
	$(BIN)/python benchmarks/speed/one_row.py
	$(BIN)/python benchmarks/tables/fit_time.py .venv-tables/bin/python $(DATA)
	TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python benchmarks/speed/devices.py
	$(BIN)/python benchmarks/ivon_step.py
	$(BIN)/python benchmarks/laplace_classes.py

# The estimators beside CatBoost, RealMLP and other peers, and on a million rows. It reports CPU time.
bench-tables: install .venv-tables/installed
	$(BIN)/python benchmarks/tables/run.py .venv-tables/bin/python $(DATA)
	TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/python benchmarks/tables/scale.py

# All of scikit-learn's checks of the estimators. The suite runs only a few.
check-estimators: install
	$(BIN)/python -m tests.estimators.all_checks

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-floors/pinned: setup.py
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install --quiet $(FLOORS) "tensorflow-probability[tf]" pytest pytest-xdist hypothesis
	touch $@

# After .venv, because both editable installs write the same egg-info folder.
.venv-floors/installed: .venv-floors/pinned | .venv/installed
	.venv-floors/bin/pip install --quiet --editable . $(FLOORS)
	touch $@

# It sees the packages of .venv, and holds only those that the extra adds or replaces.
.venv-hub/installed: .venv/installed | .venv-floors/installed
	$(PYTHON) -m venv .venv-hub
	$(call site_packages,.venv) > "$$($(call site_packages,.venv-hub))/venv.pth"
	.venv-hub/bin/pip install --quiet --editable ".[hub]"
	touch $@

.venv-peers/installed: .venv/installed
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet $$($(BIN)/pip freeze | grep -iE '^(tensorflow|keras)==') \
		"tensorflow-probability[tf]" setuptools edward2==0.0.2 keras-proba==0.1.0
	touch $@

.venv-tables/installed:
	$(PYTHON) -m venv .venv-tables
	.venv-tables/bin/pip install --quiet torch==2.13.0 pytabkit==1.8.0 catboost==1.2.10 ngboost==0.6.2
	touch $@
