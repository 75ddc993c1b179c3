PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
# The build of torch: auto is CUDA where there is an NVIDIA GPU, and cpu elsewhere.
TORCH ?= auto

BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
# uv does not read pip's variables.
INSTALL := $(UV) pip install --python $(BIN)/python --constraint $(CONSTRAINTS) \
	$(PIP_FIND_LINKS:%=--find-links %) $(PIP_INDEX_URL:%=--default-index %)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
HAS_MODULE := $(BIN)/python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))'

# Many images set this. Each model process would then compile torch anew, which more than doubles its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick lint setup

run: $(VENV)/.serving  ## Serve on the embedded model. Pass flags with ARGS="--port 9000".
	@exec $(BIN)/comeagain serve $(ARGS)

test: setup  ## Run every test that needs no other server.
	$(PYTEST) $(ARGS)

test-quick: setup  ## Run the quick tests of the engine, the runtime and the proxy. They load no model.
	$(PYTEST) -m "not server and not slow" tests/engine tests/runtime tests/proxy/test_*.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

setup: $(VENV)/.ready  ## Install every extra, and the development tools.

# On Linux, PyPI's torch brings several GB of CUDA, so it is the last resort.
$(VENV)/.torch: $(CONSTRAINTS)
	@echo "Installing torch into $(VENV)"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@test -x $(UV) || $(BIN)/pip install --quiet --disable-pip-version-check uv
	@$(INSTALL) --no-deps --no-index torch 2>/dev/null \
		|| $(INSTALL) --no-deps --torch-backend $(TORCH) torch \
		|| echo "PyTorch's own index cannot be reached, so torch will come from PyPI: about 3 GB on Linux."
	@touch $@

$(VENV)/.serving: pyproject.toml $(VENV)/.torch
	@echo "Installing what serving needs"
	@$(INSTALL) --editable ".[reprompt,evidence]"
	@$(HAS_MODULE) en_core_web_sm || $(BIN)/python -m spacy download en_core_web_sm 2>/dev/null \
		|| echo "spaCy's English model could not be fetched. Pauses will be placed by word lists."
	@touch $@

$(VENV)/.ready: $(VENV)/.serving
	@echo "Installing the other extras, and the development tools"
	@$(INSTALL) --editable ".[dev]"
	@touch $@
