PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
LATEST ?= .venv-latest
SEED ?= 17
READY := .venv/.ready
QUICK := not faults and not rehearsal and not conformance

.PHONY: setup demo demo-chat test test-faults test-oldest test-latest conformance rehearse gpu-check lint

setup: $(READY)

# Without compiled bytecode, every start would take twice as long.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/python -m data_tools.demo_corpus data/demo.jsonl
	$(BIN)/python data_tools/convert.py data/demo.jsonl --out data/demo --tokenizer bpe:2048 --seq-len 128 --val-fraction 0.02
	$(BIN)/composer-lm train recipes/demo.yaml
	$(BIN)/composer-lm generate runs/demo --prompt 'def' --max-new-tokens 150 --top-k 20 --seed 1

# From raw text to a model that answers. A step that is done is passed over, and one that was killed resumes.
CHAT_DATA := data/demo-chat
CHAT_RUNS := $(addprefix runs/demo-chat/seed-$(SEED)/,pretrain finetune grpo)
CHAT_FLAGS := --val $(CHAT_DATA)/val.jsonl --tokenizer $(CHAT_DATA)/text/tokenizer --seq-len 128
demo-chat: setup
	$(BIN)/python -m data_tools.demo_corpus data/demo.jsonl
	$(BIN)/python -m data_tools.demo_spelling $(CHAT_DATA)
	$(BIN)/composer-lm convert data/demo.jsonl --out $(CHAT_DATA)/text --tokenizer bpe:512 --chat-template chatml --seq-len 128 --val-fraction 0.02
	$(BIN)/composer-lm convert $(CHAT_DATA)/finetune.jsonl --out $(CHAT_DATA)/finetune $(CHAT_FLAGS)
	$(BIN)/composer-lm convert $(CHAT_DATA)/grpo.jsonl --out $(CHAT_DATA)/grpo $(CHAT_FLAGS) --no-packing
	$(BIN)/composer-lm train recipes/demo-chat/pretrain.yaml seed=$(SEED)
	$(BIN)/composer-lm train recipes/demo-chat/finetune.yaml seed=$(SEED)
	$(BIN)/composer-lm train recipes/demo-chat/grpo.yaml seed=$(SEED)
	$(BIN)/composer-lm report $(CHAT_RUNS) --out runs/demo-chat/seed-$(SEED)/report.html
	echo 'How do you spell harbour?' | $(BIN)/composer-lm chat $(lastword $(CHAT_RUNS)) --temperature 0

# One thread for each test process: the models are tiny, and the cores are shared.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m '$(QUICK)'

test-faults: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m faults

# The same tests with each dependency and extra at its floor. The resolver alone would let other packages raise some.
test-oldest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	grep -oE '"[a-z][^"]*>=[0-9.]+' pyproject.toml | sed -E 's/"//; s/>=(.*)/==\1.*/' > $(OLDEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --compile-bytecode --resolution lowest-direct -c $(OLDEST)/floors.txt \
		--all-extras -r pyproject.toml -e .
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest -q -n 2 --dist loadfile -m '$(QUICK)'

# The same tests with the newest torch and transformers.
test-latest: setup
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LATEST)
	$(BIN)/uv pip install --quiet --python $(LATEST) --compile-bytecode --upgrade --overrides latest.txt -e '.[dev]'
	OMP_NUM_THREADS=1 $(LATEST)/bin/pytest -q -n 2 --dist loadfile -m '$(QUICK)'

# Every causal architecture of transformers, made tiny. `python -m tests.conformance.table` writes docs/architectures.md.
conformance: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m conformance tests/conformance

# The large recipes on a simulated H100. FULL=1 cuts no layers, and prints the table in docs/gpu.md.
rehearse: setup
	REHEARSE_FULL_SIZE=$(FULL) OMP_NUM_THREADS=1 $(BIN)/pytest -q -rsfE -n $(if $(FULL),0,2) -m rehearsal tests/rehearsal

# On a real GPU. With packed wheels it needs no network, and takes the machine's own Python and torch.
PACKED := $(wildcard wheels/*.whl)
gpu-check: $(if $(PACKED),,setup)
	$(if $(PACKED),$(PYTHON),$(BIN)/python) -m tests.gpu.check $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
