# The main job:  make identify train flash experiment
# Variables: PROBLEM, DATA (one or more logs), VALIDATE, OUT, PORT, SEED, REFERENCE.
# Each stage keeps the hashes of its inputs, and does nothing when they have not changed.

PYTHON ?= python3
OUT = build
VENV = .venv
READY = $(VENV)/ready
INSTALL = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -e
TINYDPC = $(VENV)/bin/python -m tinydpc
export PATH := $(PATH):$(CURDIR)/.tools/usr/bin

# These count only on make's command line: a PORT in the environment must never select hardware.
given = $(if $(findstring command line,$(origin $(1))),$(value $(1)))
quote = '$(subst ','\'',$(1))'
option = $(if $(call given,$(2)),--$(1)=$(call quote,$(call given,$(2))))
is_file = $(shell test -f $(call quote,$(1)) && echo yes)
data = $(if $(call is_file,$(call given,DATA)),$(call option,data,DATA),\
	$(foreach log,$(call given,DATA),--data=$(call quote,$(log))))
LOGS = $(data) $(call option,validate,VALIDATE)
COMMON = $(if $(call given,PROBLEM),$(call quote,$(call given,PROBLEM))) --out=$(call quote,$(OUT)) \
	$(call option,port,PORT) $(call option,seed,SEED)
named = $(filter $(1),$(MAKECMDGOALS))

.PHONY: run identify model train verify export flash experiment compare serve setup compiler \
	test lint paper bench clean

run: identify train flash experiment

identify: setup
	@$(TINYDPC) identify $(COMMON) $(LOGS)

# A later stage asks for `model`, which keeps whatever an earlier `make identify` fitted.
model: setup $(if $(call named,identify run)$(if $(MAKECMDGOALS),,default),identify)
	@$(if $(filter identify,$^),:,$(TINYDPC) identify --keep $(COMMON) $(LOGS))

train: model
	@$(TINYDPC) train $(COMMON)

# These use the policy that is there, even a failed one, and train only if none is.
trained = $(if $(call named,train run)$(if $(MAKECMDGOALS),,default),train,\
	$(if $(call is_file,$(OUT)/policy.json),setup,train))

verify export flash compare serve: $(trained)
	@$(TINYDPC) $@ $(COMMON)

experiment: $(trained) $(if $(call named,flash run)$(if $(MAKECMDGOALS),,default),flash)
	@$(TINYDPC) experiment $(COMMON) $(call option,reference,REFERENCE)

# Each target installs only what it needs. The port `sim` needs neither emulator nor compiler.
setup: $(READY) $(if $(filter sim SIM,$(call given,PORT)),,$(VENV)/emulator compiler)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[plot]'
	@touch $@

$(VENV)/emulator: $(READY)
$(VENV)/dev: $(VENV)/emulator
$(VENV)/emulator $(VENV)/dev:
	$(INSTALL) '.[$(@F)]'
	@touch $@

# Nor does a problem without a `board` need the compiler.
has_board = $(VENV)/bin/python -c 'import sys, tinydpc.problem as p; \
	sys.exit(p.load(sys.argv[1]).board == "none")' $(call quote,$(call given,PROBLEM)) 2>/dev/null
compiler: $(READY)
	@command -v arm-none-eabi-gcc >/dev/null || ! $(has_board) || sh firmware/get-compiler.sh .tools

test: $(VENV)/dev compiler
	$(VENV)/bin/python -m pytest -q -n 2

lint: $(VENV)/dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The paper's tables and figures. Under -j the models, and then the policies, are made side by side.
PAPER = $(VENV)/bin/python -m benchmarks.paper --out=$(call quote,$(OUT)/paper)
ROWS = ude-12 ude-6 default ode-12 ode-6 linear-12 linear-6 linear-3 empc-3 empc-6 empc-12
paper: $(ROWS:%=paper-row-%)
	@$(PAPER) report
paper-row-ude-%: paper-ude
	@$(PAPER) row ude-$*
paper-row-%: paper-ode
	@$(PAPER) row $*
paper-ude: paper-ode
	@$(PAPER) ude
paper-ode: setup
	@$(PAPER) ode $(LOGS)

# The peers are large, so they get an environment of their own.
.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check -e '.[bench,plot,emulator]'
	@touch $@

# Every library picks its own kernels: a forced OpenBLAS one would slow NumPy and none of its peers.
bench: setup .venv-bench/ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python -m benchmarks $(call quote,$(OUT)/bench)

# Recordings from a real board cannot be made again, so they stay.
clean:
	@test ! -d build || find build -type f ! -path '*/recordings/*' -delete
