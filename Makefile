PYTHON ?= python3
# The version that the tests and the figures use. Leave it empty to keep a torch that you installed.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: help install demo test test-learning lint

help: ## List the targets
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 16

install: .venv/installed ## Install the package and its tools into .venv

demo: install ## Run the whole loop on simulated logs (SEED=N for other logs)
	$(BIN)/babylon-rl demo $(if $(SEED),--seed $(SEED))

test: install ## Run the tests, on tiny models
	$(BIN)/pytest -n 2 --dist loadfile $(PYTEST_ARGS)

test-learning: install ## Run the demo as a test, on the real model
	$(BIN)/pytest -m learning $(PYTEST_ARGS)

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
