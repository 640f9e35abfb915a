"""The command line. It parses the arguments and calls the function of that name in `commands`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tinydpc import ROOT
from tinydpc.errors import InputError, JobError


def _columns(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(name.strip() and spec.strip() for name, _, spec in pairs):
        raise argparse.ArgumentTypeError('write it as "y=Angle * 0.0174533,u=2"')
    return {name.strip(): spec.strip() for name, _, spec in pairs}


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("a seed is a whole number, 0 or more")
    return int(text)


OPTIONS: dict[str, dict[str, Any]] = {
    "out": {"metavar": "DIR", "help": "where results go (default: build)"},
    "port": {
        "help": "a serial device, auto, emulator or sim (default: emulator if possible, or sim)"
    },
    "seed": {"type": _seed, "help": "default: that of the existing result, or 0"},
    "data": {"metavar": "LOG", "action": "append", "help": "a log to fit; may be repeated"},
    "validate": {"metavar": "LOG", "help": "a log to score the model on"},
    "columns": {"type": _columns, "metavar": "MAP", "help": 'as in "y=Angle * 0.0174533,u=2"'},
    "validate_columns": {"type": _columns, "metavar": "MAP", "help": "for the validation log"},
    "rows": {"metavar": "FIRST:LAST", "help": "the rows of samples to fit, counted from 1"},
    "keep": {"action": "store_true", "help": "keep the existing model's logs, whatever the port"},
    "unverified": {"action": "store_true", "help": "write a controller that has not passed"},
    "reference": {"metavar": "FILE", "help": "a reference file, or potentiometer"},
    "rig": {"choices": ["model", "virtual"], "help": "the plant behind a virtual port"},
}
COMMON = ("out", "port", "seed")  # every command accepts these, and says if it has no use for one
LOGS = ("data", "validate", "columns", "validate_columns", "rows", "keep")
COMMANDS = {
    "identify": ("fit the plant to logs, or to experiments that it records", *COMMON, *LOGS),
    "train": ("train the controller, then verify it", "out", "seed"),
    "verify": ("judge the integer controller in simulation", "out"),
    "export": ("write the controller as C", "out", "unverified"),
    "flash": ("export, build the Due image and put it on the port", "out", "port"),
    "experiment": ("run the controller on the port, log and score it", *COMMON, "reference", "rig"),
    "compare": ("simulate the controller beside an LQI and the optimum", "out"),
    "serve": ("run the emulated Due in real time on a pseudo-terminal", "out", "seed"),
    "run": ("identify, train, flash and experiment", *COMMON, *LOGS, "reference", "rig"),
}


def _parser() -> argparse.ArgumentParser:
    about = "From a measured log to a verified neural controller on a microcontroller."
    parser = argparse.ArgumentParser(prog="tinydpc", description=about)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    init = commands.add_parser("init", help="write a problem folder to edit")
    init.add_argument("folder", metavar="DIR")
    examples = ", ".join(sorted(path.parent.name for path in ROOT.glob("examples/*/problem.toml")))
    init.add_argument("--example", metavar="NAME", help=f"one of {examples} (default: starter)")
    restore = commands.add_parser("restore", help="put back results from OUT/history")
    restore.add_argument("folder", metavar="DIR")
    restore.add_argument("--out", **OPTIONS["out"])
    for name, (summary, *options) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("problem", nargs="?", help="default: problem.toml, or aeropendulum")
        for option in dict.fromkeys([*COMMON, *options]):
            command.add_argument("--" + option.replace("_", "-"), **OPTIONS[option])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 if the job failed and 2 for bad input."""
    parsed = vars(_parser().parse_args(argv))
    given = {key: value for key, value in parsed.items() if value is not None}
    name = given.pop("command")
    for key in {"port", "seed"} & given.keys():
        if key not in COMMANDS[name] or (name == "identify" and "data" in given):
            print(f"tinydpc {name}: --{key} {given.pop(key)} has no effect here", file=sys.stderr)
    # The matrices are tiny, so BLAS threads would only get in each other's way.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from tinydpc import commands  # only now, so that --help does not wait for scipy

        getattr(commands, name)(**given)
    except (InputError, OSError, JobError, KeyboardInterrupt, MemoryError) as error:
        sys.stdout.flush()
        print(f"tinydpc {name}: {str(error) or type(error).__name__}", file=sys.stderr)
        return 2 if isinstance(error, InputError | OSError) else 1
    return 0


def main_of(command: str) -> NoReturn:
    """What a stage does when it is run as a script."""
    sys.exit(main([command, *sys.argv[1:]]))
