"""Remove each guard in turn, in a copy of the project, and check that a test then fails.

Run it as `python tests/remove_guards.py`. It takes some tens of minutes.
Words given as arguments select the guards whose file or text holds one of them. Arguments that
begin with tests/ name the tests to run, in place of all those of the board.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOOP, ARM, DUE = "firmware/loop.c", "firmware/arm.c", "firmware/due.c"
STARTUP, FRAMES, HOST = "firmware/startup.c", "firmware/protocol.c", "device.py"
BOARD, TOOLS = "tinydpc/aeroshield/board.py", "tinydpc/aeroshield/toolchain.py"
TESTS = ("board", "get_compiler", "frozen", "firmware", "flash", "device")

# The file, the guard's text, and what takes its place.
GUARDS = [
    (STARTUP, "board_motor(0); /* until", "/* until"),
    (STARTUP, "board_motor(0);\n    RSTC_CR", "RSTC_CR"),
    (STARTUP, "RSTC_CR = RSTC_CR_KEY | RSTC_CR_PROCRST | RSTC_CR_PERRST;", ""),
    (LOOP, "phase_t phase = STOPPED", "phase_t phase = IDLE"),
    (LOOP, "board_motor(0);", ""),
    (LOOP, "reason != NONE && active()", "reason != NONE"),
    (LOOP, "if (phase == IDLE) {", "if (!active()) {"),
    (LOOP, "stop(arm_begin());", "arm_begin();"),
    (LOOP, "stop(arm_measure());", "arm_measure();"),
    (LOOP, "stop(arm_check_limits());", "arm_check_limits();"),
    *(
        (LOOP, f"stop({cause});", "stop(NONE);")
        for cause in ("HOST_SILENT", "HOST_STOP", "LATE", "SWINGING", "REVERSED", "NO_THRUST")
    ),
    (LOOP, "stop(STARVED);", "take_sample();"),
    (LOOP, "taken == job.number", "false"),
    (LOOP, " && queued - taken < QUEUE", ""),
    (LOOP, "(uint16_t)(command->sequence + i) == (uint16_t)queued && ", ""),
    (LOOP, "enter(SETTLING);", "enter(RUNNING);"),
    (ARM, "return NO_SENSOR;", "return NONE;"),
    (ARM, "return NO_MAGNET;", "return NONE;"),
    (ARM, "move < -LARGEST_MOVE || ", ""),
    (ARM, " || move > LARGEST_MOVE", ""),
    (ARM, "counts < LOWEST || ", ""),
    (ARM, " || counts > HIGHEST", ""),
    (ARM, " && watch.high - watch.low <= STILL_BAND", ""),
    (ARM, "volts > 0.0f ? volts / MAX_VOLTS : 0.0f", "volts / MAX_VOLTS"),
    (ARM, "share = share < 1.0f ? share : 1.0f;", ""),
    (LOOP, "stop(arm_check_response());", "arm_check_response();"),
    (ARM, "response.lift_off = duty;", ""),
    (ARM, "(float)duty;\n    response.periods = 0;", "(float)duty;"),
    (ARM, "response.reading = raw;\n        response.periods = 0;", "response.reading = raw;"),
    (ARM, "response.mean_duty) / SMOOTHING", "response.mean_duty)"),
    (ARM, " || response.mean_duty > HOLDING_DUTY", ""),
    (ARM, "change > SURGE_DUTY", "false"),
    (ARM, "response.periods > 0 || ", ""),
    (ARM, "change > FAR_DUTY || ", ""),
    (ARM, " || change < -FAR_DUTY", ""),
    (DUE, "WDT_MR = WDT_MR_WDV(WATCHDOG_COUNTS) | WDT_MR_WDRSTEN | WDT_MR_WDD(0xFFF);", ""),
    (DUE, "poll < TWI_POLLS", "true"),
    (DUE, "if (status & TWI_SR_NACK)", "if (false)"),
    (DUE, "pulse < 9", "pulse < 0"),
    (DUE, "if (UART_TCR != 0)", "if (false)"),
    (FRAMES, "offsetof(command_t, crc)))", "offsetof(command_t, crc)) || true)"),
    ("tinydpc/aeroshield/protocol.py", "[0] == zlib.crc32(body)", ""),
    (HOST, " and report.sequence == token", ""),
    (HOST, "report.hash == controller_hash(image)", "True"),
    (HOST, 'mode != "input" and not controller_hash(image)', "False"),
    (HOST, "self.link.silence >= SILENCE_PATIENCE or unstarted", "unstarted"),
    (HOST, "            run.stop()\n", ""),
    (HOST, "OSError as error:\n            stopped", "EOFError as error:\n            stopped"),
    (HOST, '"SIGTERM", ', ""),
    (HOST, '"-v", ', ""),
    (HOST, '"--usb-port=0"', '"--usb-port=0", "-R"'),
    (HOST, "time.sleep(BOOT_BIT_SECONDS)", ""),
    (HOST, "return _Link(line).greet(image)", "return"),
    (TOOLS, "not shutil.which(command[0])", "False"),
    (TOOLS, '"stdint.h: No such file" in result.stderr', "False"),
    ("firmware/get-compiler.sh", "#include <stdint.h>", "int x;"),
    (BOARD, "(len(p.inputs), len(p.outputs), p.period)", "(1, len(p.outputs), p.period)"),
    (BOARD, "len(p.outputs), p.period) !=", "1, p.period) !="),
    (BOARD, "p.period) != (1, 1, PERIOD)", "PERIOD) != (1, 1, PERIOD)"),
    (BOARD, " or p.measured", ""),
    (BOARD, "u.limits, (0", "(), (0"),
    (BOARD, "p.setpoints[0], (0", "(), (0"),
    (BOARD, "angles, TRAVEL", "(), TRAVEL"),
    (BOARD, "low <= value <= high", "value <= high"),
    (BOARD, "u.slew < LEAST_SLEW", "False"),
    (BOARD, 'fitted["simulated"]', "False"),
]


def verdict(copy, files):
    """The first test that fails. A run that nothing ends counts as a failure too."""
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=line", *files]
    try:
        output = subprocess.run(command, cwd=copy, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return "a test never ends"
    assert output.returncode in (0, 1), f"the tests did not run:\n{output.stdout}{output.stderr}"
    if "does not build" in output.stdout and "stdint_h" not in output.stdout:
        return None  # a compiler's complaint is not a test of behaviour
    failures = [line for line in output.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].split("::")[1].split(" - ")[0] if failures else None


def main():
    files = [word for word in sys.argv[1:] if word.startswith("tests/")]
    words = [word for word in sys.argv[1:] if word not in files] or [""]
    files = files or [f"tests/test_{name}.py" for name in TESTS]
    guards = [g for g in GUARDS if any(word in g[0] + g[1] for word in words)]
    unnoticed = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("examples", "firmware", "tinydpc", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=lambda *_: ["__pycache__"])
        for path in (*ROOT.glob("*.py"), ROOT / "pyproject.toml"):
            shutil.copy(path, copy)
        assert verdict(copy, files) is None, "a test fails with every guard in place"
        for name, guard, replacement in guards:
            source = (ROOT / name).read_text()
            assert source.count(guard) == 1, f"{name} does not hold {guard!r} exactly once"
            (copy / name).write_text(source.replace(guard, replacement))
            failure = verdict(copy, files)
            (copy / name).write_text(source)
            unnoticed += failure is None
            print(f"{name}: {guard.strip()[:50]!r}: {failure or 'NOT NOTICED'}", flush=True)
    print(f"{len(guards) - unnoticed} of {len(guards)} removals were noticed")
    return unnoticed > 0


if __name__ == "__main__":
    sys.exit(main())
