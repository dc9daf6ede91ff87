PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check

# Without cached bytecode, every start of the command compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs run serve test check replay goldens ablate failures bench test-frameworks test-other-frameworks test-coding-agents test-long test-lowest scoreboard framework-cases real-bugs test-cloud-clients

run: .venv/.run
	@$(BIN)/lab tables

serve: .venv/.run
	@$(BIN)/lab serve

ablate: .venv/.run
	@$(BIN)/lab ablate

failures: .venv/.run
	@$(BIN)/lab ablate --failures

replay: .venv/.run
	@$(BIN)/lab replay traces/*.jsonl
	@$(BIN)/lab replay traces/real/six-questions.jsonl -- \
	  $(BIN)/lab tables live --model SmolLM2-1.7B-Instruct

goldens: .venv/.run
	@$(BIN)/python -m tests.programs.goldens

docs: .venv/.run
	@$(BIN)/python -m tests.programs.generated

bench: .venv/.dev
	@$(BIN)/python -m tests.programs.bench

test: .venv/.dev
	$(BIN)/pytest -q -n auto --dist worksteal

test-long: .venv/.dev
	$(BIN)/pytest -q -n auto --dist worksteal -m long

# Between them, these use every dependency.
test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/pytest -q tests/test_setups.py tests/script/test_load.py \
	  tests/harness/test_calls.py \
	  tests/harness/test_mcp.py::test_the_official_server_works_over_http_and_learns_of_a_cancellation \
	  tests/cli/test_serving.py::test_text_from_a_trace_stays_text_in_the_terminal \
	  tests/provider/test_recording.py::test_recorded_traffic_is_priced_by_its_model \
	  tests/test_pytest_plugin.py::test_a_snapshot_passes_until_the_prompt_changes \
	  tests/test_secrets.py::test_a_key_that_the_audited_agent_prints_as_it_fails_is_in_no_report

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-frameworks: .venv/.dev .venv-frameworks/.support .venv-old-sdks/.ready \
  fixtures/vitest/node_modules/.ready
	$(BIN)/pytest -q -n auto --dist worksteal -m frameworks

test-other-frameworks: .venv/.dev .venv-other-frameworks/.ready
	$(BIN)/pytest -q -n auto -m other_frameworks

test-coding-agents: .venv/.run
	@$(BIN)/python -m tests.programs.coding_agents

framework-cases: .venv/.run .venv-frameworks/.ready
	@$(BIN)/python -m tests.programs.framework_cases

real-bugs: .venv/.run
	@$(BIN)/python -m tests.programs.real_bugs

test-cloud-clients: .venv/.run
	@$(BIN)/python -m tests.programs.cloud_clients

scoreboard: .venv/.run .venv-frameworks/.ready
	@$(BIN)/python -m tests.programs.scoreboard

.venv/.run: pyproject.toml
	@echo "Setting up .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python $(PIP) -e '.[mcp]' >&2
	@$(BIN)/python -m compileall -q lab
	@touch $@

.venv/.dev: .venv/.run
	@$(BIN)/python $(PIP) -e '.[dev]' >&2
	@touch $@

.venv-lowest/.ready: pyproject.toml tests/programs/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/programs/lowest.py > .venv-lowest/requirements.txt
	.venv-lowest/bin/python $(PIP) -r .venv-lowest/requirements.txt -e .
	@touch $@

# The support app's suite runs in the frameworks' own environment, so it needs the plugin there.
.venv-frameworks/.support: .venv-frameworks/.ready fixtures/support/requirements.txt pyproject.toml
	.venv-frameworks/bin/python $(PIP) -r fixtures/support/requirements.txt -e '.[pytest]'
	@touch $@

fixtures/vitest/node_modules/.ready: fixtures/vitest/package.json
	cd fixtures/vitest && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@

.venv-%/.ready: fixtures/agents/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(PIP) -r $<
	@touch $@
