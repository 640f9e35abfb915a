# The main job:  make identify train flash experiment
# Variables: PROBLEM, DATA (one or more logs), VALIDATE, ROWS, OUT, PORT, SEED, REFERENCE.
# Each stage keeps the hashes of its inputs, and does nothing when they have not changed.

PYTHON ?= python3
$(foreach name,PROBLEM DATA VALIDATE ROWS OUT PORT SEED REFERENCE,\
	$(if $(findstring environment,$(origin $(name))),\
	$(warning $(name) in the environment is not used; write `make $(name)=...`)))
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
FIT = $(LOGS) $(call option,rows,ROWS)
refit = $(call given,DATA)$(call given,VALIDATE)$(call given,ROWS)
goals = $(patsubst run,identify train flash experiment,$(or $(MAKECMDGOALS),run))
named = $(filter $(1),$(goals) $(if $(filter train,$(goals)),model))

# A variable goes to the stages that use it. If no goal does, it goes to each, which then says so.
recording = $(if $(call given,DATA),,identify model)
shared = $(if $(or $(filter $@,$(3)),$(if $(call named,$(3)),,unused)),$(call option,$(1),$(2)))
COMMON = $(if $(call given,PROBLEM),$(call quote,$(call given,PROBLEM))) --out=$(call quote,$(OUT)) \
	$(call shared,port,PORT,$(recording) flash experiment) \
	$(call shared,seed,SEED,$(recording) train experiment serve)

stages = $(call named,identify model train verify export flash experiment compare serve)
used = PYTHON VENV OUT $(if $(stages),PROBLEM DATA VALIDATE ROWS PORT SEED) \
	$(if $(call named,experiment),REFERENCE) $(if $(call named,paper%),DATA VALIDATE) \
	$(if $(call named,plants),SEED) $(if $(call named,setup compiler),PROBLEM PORT)
$(foreach name,$(filter-out $(used) .%,$(.VARIABLES)),\
	$(if $(findstring command line,$(origin $(name))),$(warning $(name) is not used by $(goals))))

.PHONY: run identify model train verify export flash experiment compare serve setup compiler \
	test lint paper plants bench clean

run: identify train flash experiment

identify: setup
	@$(TINYDPC) identify $(COMMON) $(FIT)

# A later stage asks for `model`, which keeps whatever an earlier `make identify` fitted.
model: setup $(if $(call named,identify),identify)
	@$(if $(filter identify,$^),:,$(TINYDPC) identify --keep $(COMMON) $(FIT))

train: model
	@$(TINYDPC) train $(COMMON)

# These use the policy that is there, even a failed one, and train only for a new log or if
# there is none.
trained = $(if $(call named,train)$(refit),train,\
	$(if $(call is_file,$(OUT)/policy.json),setup $(call named,identify),train))

verify export flash compare serve: $(trained)
	@$(TINYDPC) $@ $(COMMON)

experiment: $(trained) $(if $(call named,flash),flash)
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
CONTROLLERS = ude-12 ude-6 default ode-12 ode-6 linear-12 linear-6 linear-3 empc-3 empc-6 empc-12
paper: $(CONTROLLERS:%=paper-row-%)
	@$(PAPER) report
paper-row-ude-%: paper-ude
	@$(PAPER) row ude-$*
paper-row-%: paper-ode
	@$(PAPER) row $*
paper-ude: paper-ode
	@$(PAPER) ude
paper-ode: setup
	@$(PAPER) ode $(LOGS)

# Five simulated plants, each from logs to C, beside a PID or an LQI.
plants: $(READY)
	@$(VENV)/bin/python -m benchmarks.plants $(call quote,$(OUT)/plants) $(call option,seed,SEED)

# The peers are large, so they get an environment of their own.
.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check -e '.[bench,plot,emulator]'
	@touch $@

# Every library picks its own kernels: a forced OpenBLAS one would slow NumPy and none of its peers.
bench: setup .venv-bench/ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python -m benchmarks $(call quote,$(OUT)/bench)

# Only files that tinydpc wrote go. Recordings stay, and models and policies move to OUT/history.
clean:
	@$(or $(wildcard $(VENV)/bin/python),$(PYTHON)) -c \
		'import sys; from tinydpc.files import clean; clean(sys.argv[1])' $(call quote,$(OUT))
