"""The host against the real Due image, over a cable that misbehaves.

TINYDPC_SOAK_SECONDS=3600 makes the soak last one emulated hour.
"""

import errno
import os
import random
import resource
import select
import shutil
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import serial
import virtual_board as board
from hypothesis import given, settings
from hypothesis import strategies as st
from virtual_board import COUNT, Bench, Cause

from tinydpc import device, models, problem
from tinydpc.aeroshield import protocol, toolchain
from tinydpc.aeroshield.board import run as run_on_board
from tinydpc.aeroshield.protocol import Kind, Phase
from tinydpc.errors import InputError, JobError

LEVEL = np.full(300, 0.4)


def wandering(count):
    """A reference in which no two neighbours are equal, so that any slip in order shows."""
    return 0.3 + 0.2 * np.sin(np.arange(count) / 50) + np.random.default_rng(0).random(count) / 100


def assert_whole_and_right(recording, reference):
    assert recording.stopped is None
    assert np.array_equal(recording.r, np.float32(reference))
    assert np.array_equal(recording.u, board.expected_inputs(reference, recording.y))


def noisy(seed, flip=0.0, drop=0.0, repeat=0.0):
    """A cable that damages each byte with these probabilities."""
    rng = random.Random(seed)

    def carry(byte):
        byte ^= rng.randrange(1, 256) if rng.random() < flip else 0
        return bytes([byte]) * ((rng.random() >= drop) + (rng.random() < repeat))

    return lambda data: b"".join(map(carry, data))


def delayed(periods):
    on_the_way = [b""] * periods
    return lambda data: on_the_way.append(data) or on_the_way.pop(0)


# ---- Building ----


def test_an_image_is_built_again_only_when_its_inputs_change(tmp_path, monkeypatch):
    folder = shutil.copytree(board.CONTROLLER, tmp_path / "a folder with spaces")
    image = device.build_image(folder, tmp_path / "out")
    first = image.read_bytes()
    assert device.build_image(None, tmp_path / "out") != image
    with monkeypatch.context() as patch:
        patch.delattr("subprocess.run")
        assert device.build_image(folder, tmp_path / "out") == image

    image.write_bytes(first[:100])
    assert device.build_image(folder, tmp_path / "out").read_bytes() == first
    header = folder / "dpc.h"
    header.write_text(header.read_text().replace("1234ABCD", "0BADF00D"))
    assert bytes.fromhex("0df0ad0b") in device.build_image(folder, tmp_path / "out").read_bytes()


def test_a_missing_compiler_or_controller_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no dpc.h"):
        device.build_image(tmp_path, tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not device.can_emulate()
    with pytest.raises(InputError, match="gcc-arm-none-eabi"):
        device.build_image(None, tmp_path)


def compiler_with(folder, monkeypatch, script):
    """Put a compiler first on PATH that runs this line of shell, and then the real one."""
    wrapper = folder / toolchain.COMPILER
    wrapper.write_text(f'#!/bin/sh\n{script}\nexec "{shutil.which(toolchain.COMPILER)}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_a_compiler_that_does_not_know_its_objcopy_builds_the_same_image(tmp_path, monkeypatch):
    expected = board.image(None).read_bytes()
    (tmp_path / "objcopy").symlink_to(shutil.which("false"))
    compiler_with(tmp_path, monkeypatch, 'case "$1" in -print-prog*) echo objcopy; exit; esac')
    assert device.build_image(None, tmp_path).read_bytes() == expected


def test_a_missing_objcopy_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "OBJCOPY", str(tmp_path / "arm-none-eabi-objcopy"))
    with pytest.raises(InputError, match="objcopy is not on PATH"):
        device.build_image(None, tmp_path)


def test_a_compiler_without_stdint_h_gets_a_cure(tmp_path, monkeypatch):
    for name in ("stdbool.h", "stddef.h"):
        (tmp_path / name).touch()
    compiler_with(tmp_path, monkeypatch, f'set -- -nostdinc -I "{tmp_path}" "$@"')
    with pytest.raises(InputError, match="picolibc-arm-none-eabi"):
        device.build_image(None, tmp_path)


def test_an_image_tells_the_hash_of_its_controller():
    assert toolchain.controller_hash(board.image()) == 0x1234ABCD
    assert toolchain.controller_hash(board.image(None)) == 0


# ---- Starting ----


def test_the_recording_image_plays_volts_and_refuses_to_close_the_loop():
    volts, bench = wandering(200) + 0.7, Bench(binary=board.image(None).read_bytes())
    recording = bench.record(volts, "input", controller=None)
    assert np.array_equal(recording.u, np.float32(volts))
    assert np.isnan(recording.r).all() and recording.y.max() > 0.3
    with pytest.raises(InputError, match="cannot close the loop"):
        bench.record(volts, controller=None)
    with pytest.raises(JobError, match="holds the recording image"):
        bench.record(volts)


@pytest.mark.parametrize("mode", ["reference", "potentiometer", "input"])
def test_a_board_with_another_controller_is_refused_before_the_motor_turns(mode):
    hashes = (word.to_bytes(4, "little") for word in (0x1234ABCD, 0x1234ABCE))
    bench = Bench(binary=board.image().read_bytes().replace(*hashes))
    with pytest.raises(JobError, match="holds controller 1234abce"):
        bench.record(LEVEL, mode)
    assert bench.send_for(3.0).phase == Phase.IDLE and bench.rig.first_on is None


@pytest.mark.parametrize("samples", [[], [0.1, np.nan], [np.inf], [1e39], [[0.1], [0.2]]])
def test_unusable_samples_are_refused(samples):
    with pytest.raises(InputError, match="finite"):
        Bench().record(samples, "input")


def test_boot_noise_and_reports_from_before_the_reset_are_ignored():
    earlier, old = Bench(), []
    earlier.to_host = lambda data: old.append(data) or data
    earlier.record(LEVEL[:20])
    bench, backlog = Bench(), [random.Random(0).randbytes(500) + b"".join(old)]
    bench.to_host = lambda data: (backlog.pop() if backlog else b"") + data
    reference = wandering(50)
    assert_whole_and_right(bench.record(reference), reference)


@pytest.mark.parametrize("answer", [b"", b"Hello from another sketch\r\n"])
def test_a_board_that_does_not_speak_the_protocol_gets_a_cure(answer):
    bench = Bench()
    bench.to_host = lambda _: answer
    with pytest.raises(JobError, match="Flash it first"):
        bench.record(LEVEL)


def test_a_board_that_never_hears_start_is_given_up():
    bench = Bench()
    bench.to_board = lambda data: data if data[1] == Kind.HELLO else b""
    with pytest.raises(JobError, match="stopped answering"):
        bench.record(LEVEL)


# ---- A bad line ----


def test_with_1_percent_of_bytes_corrupted_each_way_nothing_is_wrong_or_lost():
    reference = wandering(int(os.environ.get("TINYDPC_SOAK_SECONDS", 30)) * 100)
    bench = Bench()
    bench.to_board, bench.to_host = noisy(1, flip=0.01), noisy(2, flip=0.01)
    recording = bench.record(reference)
    assert_whole_and_right(recording, reference)
    assert recording.y == pytest.approx(bench.rig.readings[-len(reference) - 1 : -1], abs=COUNT)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.integers(0, 99), st.tuples(*[st.floats(0, 0.003)] * 3), st.integers(0, 2))
def test_dropped_repeated_and_late_bytes_lose_nothing(seed, rates, lag):
    bench, reference = Bench(), wandering(400)
    damage, delay = noisy(seed + 100, *rates), delayed(lag)
    bench.to_board, bench.to_host = noisy(seed, *rates), lambda data: delay(damage(data))
    assert_whole_and_right(bench.record(reference), reference)


def test_whole_frames_that_come_twice_do_no_harm():
    bench, reference = Bench(), wandering(400)
    bench.to_board = bench.to_host = lambda data: data * 2
    assert_whole_and_right(bench.record(reference), reference)


def test_a_host_that_stalls_for_100_ms_again_and_again_loses_nothing():
    bench, reference = Bench(), wandering(1000)
    bench.at_sample = dict.fromkeys(range(0, 1000, 15), lambda b: b.due.run(0.1))
    assert_whole_and_right(bench.record(reference), reference)


def test_samples_that_cannot_be_fetched_again_are_marked_and_keep_their_place(monkeypatch):
    bench, reference, parse = Bench(), wandering(500), protocol.parse

    def lose_ten(stream):
        reports, tail = parse(stream)
        return [r for r in reports if r.phase == Phase.IDLE or not 100 <= r.sequence < 110], tail

    monkeypatch.setattr(protocol, "parse", lose_ten)
    recording = bench.record(reference)
    lost = np.isnan(recording.y)
    assert np.flatnonzero(lost).tolist() == list(range(100, 110))
    assert np.isnan(recording.u[lost]).all() and np.isnan(recording.r[lost]).all()
    assert np.array_equal(recording.r[~lost], np.float32(reference)[~lost])


def test_a_soak_across_the_wrap_of_sequence_and_cycle_counter_loses_nothing():
    reference = wandering(int(os.environ.get("TINYDPC_SOAK_SECONDS", 660)) * 100)
    bench, peaks = Bench(), []

    def note_memory(_):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    bench.at_sample[100] = note_memory
    recording = bench.record(reference)
    note_memory(bench)
    assert_whole_and_right(recording, reference)
    assert recording.cycles < 1000
    growth = (peaks[1] - peaks[0]) * (1 if sys.platform == "darwin" else 1024)
    print(f"{len(reference)} samples, peak memory grew by {growth} bytes")
    assert growth < 4e6 + 120 * len(reference)  # the table, the recording, and the rig's notes


# ---- Ending early ----


@pytest.mark.parametrize("name, word", [("SIGINT", "Ctrl-C"), ("SIGTERM",) * 2, ("SIGHUP",) * 2])
def test_a_signal_stops_the_motor_and_keeps_the_samples(name, word):
    bench, number, escaped = Bench(), signal.Signals[name], []
    bench.at_sample[100] = lambda _: signal.raise_signal(number)
    usual = signal.signal(number, lambda *_: escaped.append(name))
    try:
        recording = bench.record(LEVEL)
        assert not escaped
        signal.raise_signal(number)
        assert escaped  # the handler is back
    finally:
        signal.signal(number, usual)
    assert word in recording.stopped
    assert 101 <= len(recording.y) <= 103 and np.isfinite(recording.y).all()
    assert bench.report.cause == Cause.HOST_STOP
    assert bench.rig.last_on - bench.injected_at < 0.02


def test_a_host_that_hears_nothing_stops_the_motor():
    bench = Bench()
    bench.at_sample[100] = lambda b: setattr(b, "to_host", lambda _: b"")
    recording = bench.record(LEVEL)
    assert "stopped answering" in recording.stopped and len(recording.y) == 100
    assert bench.send_for(1.0).cause == Cause.HOST_STOP
    assert bench.rig.last_on - bench.injected_at < 0.52


def test_unplugging_a_real_serial_port_keeps_the_samples_and_the_board_stops_itself():
    bench, (ours, theirs) = Bench(), os.openpty()

    def bridge():
        # Emulated time moves only when the host speaks, so a busy computer changes nothing.
        while not bench.injected_at and select.select([ours], [], [], 30)[0]:
            bench.write(os.read(ours, 4096))
            os.write(ours, b"".join(bench.read(4096) for _ in range(4)))
        os.close(ours)

    bench.at_sample[100] = lambda _: None
    thread = threading.Thread(target=bridge)
    thread.start()
    model = models.virtual_rig(problem.load())
    recording = run_on_board(model, os.ttyname(theirs), board.image(), LEVEL, "reference", None)
    thread.join()
    os.close(theirs)
    assert "Check the USB cable" in recording.stopped
    assert len(recording.y) > 0
    assert np.array_equal(recording.u[:, 0], board.expected_inputs(*recording.r.T, *recording.y.T))
    assert bench.send_for(1.0).cause == Cause.HOST_SILENT
    assert bench.rig.last_on - bench.injected_at <= 0.25


def test_the_status_line_is_shown_only_on_a_terminal_and_is_wiped(capsys, monkeypatch):
    Bench().record(LEVEL)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Bench().record(LEVEL)
    shown = capsys.readouterr().err
    assert "\rzeroing" in shown and "of 3.0 s   r  0.400 rad" in shown
    assert shown.endswith("\r\x1b[K") and "\n" not in shown


# ---- Ports ----


def test_a_missing_port_or_a_plain_file_gets_a_cure(tmp_path):
    with pytest.raises(InputError, match="does not exist. Plug in"):
        device.connect(str(tmp_path / "ttyACM9"))
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="does not open as a serial port"):
        device.connect(str(tmp_path / "file"))


def test_a_busy_port_gets_a_cure():
    ours, theirs = os.openpty()
    with device.connect(os.ttyname(theirs)), pytest.raises(InputError, match="is in use. Close"):
        device.connect(os.ttyname(theirs))
    os.close(ours)
    os.close(theirs)


def test_a_forbidden_port_gets_a_cure(monkeypatch):
    def forbid(*_):  # file modes would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(serial.serialposix.os, "open", forbid)
    with pytest.raises(InputError, match="dialout"):
        device.connect("port")


def test_auto_takes_the_one_programming_port(monkeypatch):
    plugged = [SimpleNamespace(device="native", vid=0x2341, pid=0x003E)]
    monkeypatch.setattr(device.list_ports, "comports", lambda: plugged)
    with pytest.raises(InputError, match="No Arduino Due"):
        device.find("auto")
    plugged.append(SimpleNamespace(device="first", vid=0x2341, pid=0x003D))
    assert device.find("auto") == "first"
    plugged.append(SimpleNamespace(device="second", vid=0x2A03, pid=0x003D))
    with pytest.raises(InputError, match="first, second"):
        device.find("auto")
