# Every target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BY_FILE := --numprocesses 2 --dist loadfile --no-loadscope-reorder
PUBLIC := dataprep readers readers.examples readers.odps readers.recordio readers.tensorflow \
  readers.testing readers.tfrecord readers.torch trainer trainer.callbacks trainer.layers \
  trainer.orca trainer.orca.data.pandas

.PHONY: demo test test-system test-oldest test-quick lint docs bench fuzz java

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# Tests start many processes, which would each compile the source where Python keeps no bytecode.
test: java lint
	$(BIN)/python -m compileall -q readers dataprep trainer jobs
	$(BIN)/pytest $(BY_FILE) --durations 15 -m "not system"

test-system: java $(VENV)/.dev
	$(BIN)/pytest $(BY_FILE) --durations 15 -m system

# Spark 3.5 with the lowest numpy, pyarrow and pandas. TensorFlow's own floors are higher.
test-oldest: java $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(BY_FILE) --durations 5 \
	  tests/cluster tests/jobs/test_convert_job.py tests/dataprep/spark tests/dataprep/encoding \
	  tests/dataprep/exporting tests/dataprep/statistics tests/dataprep/conversion/sources \
	  tests/readers/examples tests/readers/tables tests/readers/arrow \
	  --ignore tests/readers/tables/lakehouse \
	  -k "not (train or tensorflow or packed_environment or s3 or object_store)"

test-quick: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 -m "not slow and not system"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/reference.py build/api $(PUBLIC)

bench: java $(VENV)/.dev
	$(BIN)/python -m benchmarks

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzzing

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
	  echo "Spark needs Java 17 or newer. On Debian or Ubuntu: apt-get install openjdk-17-jre-headless"; \
	  echo "Without Java, make demo and make test-quick still work."; exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dataprep needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[train]" scikit-learn
	@touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --constraint constraints-oldest.txt \
	  --editable ".[spark,odps,s3]" hypothesis protobuf psutil pytest pytest-timeout pytest-xdist
	@touch $@

# pip would compile on one core. A few packages ship files that aren't meant to compile.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	@touch $@ $(VENV)/.demo
