"""Remove each guard in turn, in a copy of the project, and check that a test then fails.

Run it as `python tests/remove_guards.py`. It takes about ten minutes.
Words given as arguments select the guards whose text holds one of them.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOOP, ARM, DUE = "firmware/loop.c", "firmware/arm.c", "firmware/due.c"
STARTUP, FRAMES, HOST = "firmware/startup.c", "firmware/protocol.c", "device.py"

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
    (DUE, "WDT_MR = WDT_MR_WDV(WATCHDOG_COUNTS) | WDT_MR_WDRSTEN | WDT_MR_WDD(0xFFF);", ""),
    (DUE, "poll < TWI_POLLS", "true"),
    (DUE, "if (status & TWI_SR_NACK)", "if (false)"),
    (DUE, "pulse < 9", "pulse < 0"),
    (DUE, "if (UART_TCR != 0)", "if (false)"),
    (FRAMES, "offsetof(command_t, crc)))", "offsetof(command_t, crc)) || true)"),
    ("tinydpc/aeroshield/protocol.py", "[0] == zlib.crc32(body)", ""),
    (HOST, " and report.sequence == token", ""),
    (HOST, "board_hash != controller_hash", "False"),
    (HOST, "link.silence >= SILENCE_PATIENCE or unstarted", "unstarted"),
    (HOST, "            _stop(link, progress)\n", ""),
    (HOST, "except OSError as error:", "except EOFError as error:"),
    (HOST, '"SIGTERM", ', ""),
    (HOST, '"-v", ', ""),
]


def verdict(copy):
    """The first test that fails. A run that nothing ends counts as a failure too."""
    files = [f"tests/test_{name}.py" for name in ("firmware", "flash", "device")]
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=line", *files]
    try:
        output = subprocess.run(command, cwd=copy, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return "a test never ends"
    assert output.returncode in (0, 1), f"the tests did not run:\n{output.stdout}{output.stderr}"
    if "does not build" in output.stdout:
        return None  # a compiler's complaint is not a test of behaviour
    failures = [line for line in output.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].split("::")[1].split(" - ")[0] if failures else None


def main():
    guards = [g for g in GUARDS if any(word in g[1] for word in sys.argv[1:] or [""])]
    unnoticed = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("examples", "firmware", "tinydpc", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=lambda *_: ["__pycache__"])
        for path in (*ROOT.glob("*.py"), ROOT / "pyproject.toml"):
            shutil.copy(path, copy)
        assert verdict(copy) is None, "a test fails with every guard in place"
        for name, guard, replacement in guards:
            source = (ROOT / name).read_text()
            assert source.count(guard) == 1, f"{name} does not hold {guard!r} exactly once"
            (copy / name).write_text(source.replace(guard, replacement))
            failure = verdict(copy)
            (copy / name).write_text(source)
            unnoticed += failure is None
            print(f"{name}: {guard.strip()[:50]!r}: {failure or 'NOT NOTICED'}", flush=True)
    print(f"{len(guards) - unnoticed} of {len(guards)} removals were noticed")
    return unnoticed > 0


if __name__ == "__main__":
    sys.exit(main())
