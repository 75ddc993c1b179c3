PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint setup

run: $(READY)  ## Serve on the embedded model. Pass flags with ARGS="--port 9000".
	@exec $(BIN)/comeagain serve $(ARGS)

test: $(READY)  ## Run every test that needs no other server.
	$(BIN)/pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	@$(BIN)/python -c "import en_core_web_sm" 2>/dev/null \
		|| $(BIN)/python -m spacy download en_core_web_sm >/dev/null 2>&1 \
		|| echo "spaCy's English model could not be fetched. Pauses will be placed by word lists."
	@touch $@
