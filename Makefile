PYTHON ?= python3
VENV ?= .venv

.PHONY: demo unit test verify quick gpu lint site manual rewrite reference

demo: $(VENV)/.installed
	$(VENV)/bin/sdeprob run models/quadratic_cost.py --plot returns.png

unit: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -o python_files="test_unit_*.py" -m "not verify"

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "not verify"

verify: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "verify and not manual"

site: $(VENV)/.manual
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build

manual: $(VENV)/.manual
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m manual

rewrite: reference
	SDEPROB_REWRITE=1 $(MAKE) manual

reference: $(VENV)/.installed
	SDEPROB_REWRITE=1 $(VENV)/bin/pytest -q tests/test_docs.py -k test_the_reference

# These are the tests that depend most on the versions of JAX, ArviZ and Gymnasium.
quick: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2 -m "not verify" tests/simulation/native tests/problem/test_switches.py tests/laws/test_returns.py tests/laws/test_arviz.py tests/laws/test_plots.py tests/laws/test_files.py tests/problem/test_generator.py tests/agents/test_environments.py tests/simulation/test_path_engine.py tests/_tracing tests/analysis/test_sensitivities.py

# It uses the environment that is active, whose JAX sees the GPU. Empty flags keep the tests from lowering XLA's effort.
gpu:
	XLA_FLAGS= $(PYTHON) -m pytest -q tests/simulation/test_path_engine.py
	XLA_FLAGS= $(PYTHON) -m pytest -q tests/_runtime/test_devices.py
	XLA_FLAGS= $(PYTHON) -m pytest -q -m "not verify" tests/solvers/monte_carlo/test_precision.py tests/problem/test_generator.py
	XLA_FLAGS= $(PYTHON) -m pytest -q tests/solvers/monte_carlo/test_monte_carlo.py tests/solvers/test_generator_form.py -m "not verify" -k "tolerance"
	$(PYTHON) -m benchmarks back_ends scaling speed

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e ".[dev]"
	touch $@

# Only a data file of HSSM's is read.
$(VENV)/.manual: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q -e ".[docs]"
	$(VENV)/bin/python -m pip install -q --no-deps "hssm==0.3.0"
	touch $@
