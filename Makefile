PYTHON ?= python3
BIN := .venv/bin
# TransformerLens 3.9, for its HookedTransformer. It shares every other package with .venv.
LEGACY := .venv/legacy
# Once these are installed, transformers and peft import them in every process. So only their own tests see them.
QUANTISERS := .venv/quantisers
# The lowest and the highest transformers that pyproject.toml allows, each with the packages that it needs.
TRANSFORMERS := .venv/transformers
ENDS := lowest-direct highest
# An environment of its own, with the lowest version that pyproject.toml allows of each direct dependency.
LOWEST := .venv/lowest
# An environment of its own, with vLLM's own wheel. That is built for CUDA, and its Python code runs without.
VLLM := .venv/vllm
# Compiling every installed file takes minutes, so Python compiles those that it imports, and keeps them.
unexport PYTHONDONTWRITEBYTECODE
export UV_HTTP_TIMEOUT ?= 180

.PHONY: test test-quick test-current test-legacy test-quantised test-transformers test-lowest test-vllm lint docs browser demo bench

# pip installs torch, so that its settings choose the build. uv is several times as fast for the rest.
.venv/ready: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --no-deps torch==2.13.0 uv
	$(BIN)/uv pip install --quiet --python .venv torch==2.13.0 --editable '.[dev]'
	touch $@

$(LEGACY)/ready: .venv/ready
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(LEGACY) 'transformer-lens==3.9.*' better-abc
	touch $@

$(QUANTISERS)/ready: .venv/ready
	$(BIN)/uv pip install --quiet --python .venv --upgrade --no-deps --target $(QUANTISERS) bitsandbytes torchao
	touch $@

$(TRANSFORMERS)-%/ready: .venv/ready
	$(BIN)/uv pip install --quiet --python .venv --upgrade --resolution $* --target $(@D) \
		"$$(grep -o 'transformers>=[^"]*' pyproject.toml)"
	touch $@

# The floors have wheels for Python 3.10 and 3.11. On Linux, torch's is a CUDA build of several gigabytes.
# The tools of the tests have no floors, so they come afterwards, at their newest.
$(LOWEST)/ready: pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[adapters,cluster,excel,figures,gguf,ifeval,openai,widget]'
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) pytest pytest-timeout pytest-xdist playwright ruptures
	touch $@

# vLLM names its own torch, which on Linux is a CUDA build of several gigabytes. The requirements after it are for GPUs.
$(VLLM)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/pip install --quiet uv
	$(VLLM)/bin/uv pip install --quiet --python $(VLLM) --no-deps vllm==0.36.0
	sed -n 's/^Requires-Dist: //p; /^torch==/q' $(VLLM)/lib/*/site-packages/vllm-*/METADATA >$(VLLM)/needs.txt
	$(VLLM)/bin/uv pip install --quiet --python $(VLLM) --requirements $(VLLM)/needs.txt \
		pytest pytest-timeout --editable .
	touch $@

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python docs/stage.py
	$(BIN)/zensical build --clean --strict

# The tests of the report and the widget need Chromium. Root can have it installed; for anyone else they are skipped without it.
browser:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null; \
	else echo "Install Chromium to run the tests of the report and the widget."; fi

test: .venv/ready
	$(MAKE) --jobs 2 lint browser docs test-legacy test-quantised test-current

# test-quick leaves out the files that need a browser or a subprocess, and the slowest of the others.
NOT_QUICK := checkpoints cli cli_fit displays explorer_page figures images install_advice notebooks quantised serving \
	answer_ends attach attach_blocks audit_causes circuits cli_rules compare devices explorer fair_comparisons families fix \
	following guards head_boost hybrids kept_work layers lora mechanism outputs precision rule_onset safe_fit sites steered \
	tables_instruction verdicts
test-quick: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -n 2 -m "not real" -k "not (mistral or gemma or qwen or neox or gpt2 or IFEval)" \
		--ignore tests/serving --ignore tests/studies $(NOT_QUICK:%=--ignore tests/test_%.py)

test-current: lint browser
	$(BIN)/pytest -n 2 --dist loadgroup --ignore tests/test_quantised.py --ignore tests/serving

test-quantised: $(QUANTISERS)/ready
	PYTHONPATH=$(abspath $(QUANTISERS)) $(BIN)/pytest -p no:cacheprovider tests/test_quantised.py

# This runs beside the other targets, so it holds its output until it ends.
test-legacy: $(LEGACY)/ready browser
	PYTHONPATH=$(abspath $(LEGACY)) INSTRLENS_EXPECT_LEGACY=1 $(BIN)/pytest -m model -p no:cacheprovider \
		>$(LEGACY)/tests.log 2>&1; status=$$?; cat $(LEGACY)/tests.log; exit $$status

# `make test` leaves this target out. The lowest transformers needs a hub library that has no plugin for pytest.
test-transformers: $(ENDS:%=$(TRANSFORMERS)-%/ready)
	for end in $(ENDS); do \
		PYTHONPATH=$(abspath $(TRANSFORMERS))-$$end $(BIN)/pytest -n 2 -m "not real" -p no:cacheprovider -p no:huggingface_hub \
			$(patsubst %,tests/test_%.py,hybrids lora attach precision gguf) || exit; \
	done

# Between them, these files use every direct dependency. `make test` leaves this target out.
test-lowest: $(LOWEST)/ready browser
	INSTRLENS_EXPECT_LOWEST=1 $(LOWEST)/bin/pytest -m "not real" -p no:cacheprovider tests/tasks tests/judges tests/studies \
		$(patsubst %,tests/test_%.py,dependencies attach chats check checkpoints cli converters datasets engine explorer \
		generate head_boost images latent method_files onset read read_workbooks results saved stats)

# `make test` leaves this target out too.
test-vllm: $(VLLM)/ready
	$(VLLM)/bin/pytest -p no:cacheprovider --confcutdir tests/serving tests/serving

demo: .venv/ready
	$(BIN)/instrlens onset --model HuggingFaceTB/SmolLM2-360M-Instruct --dataset key_value \
		--n 128 --max-pairs 16 --out out/demo.json --html out/demo.html

bench: .venv/ready
	for name in sweep rule_onset task_vectors audit sites scaling generation attach prefill long_prompt sweep_memory transfers hybrid; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/attach.py --method kvboost
