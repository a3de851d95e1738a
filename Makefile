PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# A file's tests share fixtures, so they run on one worker. tests/conftest.py orders the files.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
MARKERS ?= not slow

.PHONY: install test test-all demo lowest latest bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "$(MARKERS)"

# Also the tests of concurrent runs, full disks, Beam processes and Dask, two devices and the full DenseNet.
test-all: test
	$(PYTEST) -m slow

demo: install
	$(BIN)/mammo-tf demo

# Runs the demo on the lowest versions that pyproject.toml allows. Run it after a dependency or its use changes.
lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable .
	.venv-lowest/bin/mammo-tf demo

# Runs the tutorial on the newest versions, which a plain `pip install` gets. Run it before a release.
latest:
	$(PYTHON) -m venv --clear .venv-latest
	.venv-latest/bin/python -m pip install --quiet --editable . pytest hypothesis
	.venv-latest/bin/pytest tests/test_tutorial.py

.venv-peers/installed: benchmarks/speed/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-old-peers/installed: benchmarks/speed/old-peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-build-isolation --no-deps pyradiomics==3.0.1
	touch $@

.venv-release/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt "git+file://$(CURDIR)@bb4aaaa"
	touch $@

# make bench DATA=DIRECTORY [ONLY="reading finder"]
bench: install .venv-peers/installed .venv-old-peers/installed .venv-release/installed
	$(BIN)/python benchmarks/speed/compare.py "$(or $(DATA),$(error Give DATA, as in docs/measurements.md))" \
		--peers .venv-peers/bin/python --old-peers .venv-old-peers/bin/python --release .venv-release/bin/python \
		$(if $(ONLY),--only $(ONLY))
