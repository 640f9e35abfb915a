"""Both frame parsers against a brute-force reading of the wire format.

TINYDPC_FUZZ_SECONDS=600 keeps each fuzz test going for that long; otherwise it does two rounds.
"""

import itertools
import os
import random
import re
import shutil
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinydpc.aeroshield import protocol
from tinydpc.aeroshield.protocol import Kind, Phase
from tinydpc.aeroshield.toolchain import FIRMWARE

SUPPORT = Path(__file__).parent / "board"
COMMAND, REPORT = (0xC5, 44), (0xD5, 32)  # sync byte and size, from docs/hardware.md


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def intact_frames(stream, sync, size):
    """Try every offset. The CRC of a frame that ends in its own CRC is a known constant."""
    frames, free = [], 0
    for start in range(len(stream) - size + 1):
        if start >= free and stream[start] == sync:
            frame = stream[start : start + size]
            if zlib.crc32(frame) == 0x2144DF1C:
                frames.append(frame)
                free = start + size
    return frames


def damaged(rng, frames, sync, share):
    """The frames in a row, with this share of them flipped, cut, stretched or led by noise."""
    stream = bytearray()
    for frame in map(bytearray, frames):
        while rng.random() < share:
            at = rng.randrange(len(frame) + 1)
            piece, count = frame[at : at + 1], rng.randrange(1, 60)
            flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in piece)
            noise = [b"", flipped, piece * 2, rng.randbytes(count), bytes([sync]) * count]
            frame[at : at + rng.choice([0, 1, 1, count])] = rng.choice(noise)
        stream += frame
    return bytes(stream)


def random_stream(rng, sync, size):
    alphabet = rng.choice([range(256), (sync, 0, 255)])
    bodies = (bytes([sync, *rng.choices(alphabet, k=size - 5)]) for _ in range(1000))
    return damaged(rng, map(sealed, bodies), sync, share=rng.uniform(0.1, 0.7))


def rounds():
    end = time.monotonic() + float(os.environ.get("TINYDPC_FUZZ_SECONDS", 0))
    for seed in itertools.count():
        if seed >= 2 and time.monotonic() > end:
            print(f"{seed} rounds")
            return
        yield random.Random(seed)


def sanitised(folder, *sources):
    """Compile under ASan and UBSan. Returns the program as a function from stdin to stdout."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    flags = ["-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
    flags += ["-fsanitize=address,undefined,float-cast-overflow"]
    flags += ["-I", FIRMWARE, "-I", FIRMWARE / "recording", "-o", folder / "program"]
    subprocess.run(["gcc", *flags, FIRMWARE / "protocol.c", *sources], check=True)
    return lambda stream: subprocess.check_output([folder / "program"], input=stream)


@pytest.fixture(scope="module")
def c_parser(tmp_path_factory):
    return sanitised(tmp_path_factory.mktemp("parser"), SUPPORT / "parse_commands.c")


@pytest.fixture(scope="module")
def c_loop(tmp_path_factory):
    sources = FIRMWARE / "loop.c", FIRMWARE / "arm.c", SUPPORT / "host_board.c"
    return sanitised(tmp_path_factory.mktemp("loop"), *sources)


def random_commands(rng):
    """Runs that mostly get going, with any bit pattern in the fields."""
    for _ in range(5):
        start = rng.choice([Kind.START_REFERENCE, Kind.START_INPUT, Kind.START_POTENTIOMETER])
        kinds = [Kind.HELLO, start, *[Kind.FEED] * 600]
        for step, kind in enumerate(kinds):
            kind = rng.randrange(8) if rng.random() < 0.002 else kind
            sequence = rng.choice([rng.randrange(2**16), rng.randrange(step + 1), step // 8 * 8])
            number = rng.choice([rng.randrange(600), rng.randrange(2**32), 2**32 - 1])
            yield sealed(struct.pack("<BBHI", 0xC5, kind, sequence, number) + rng.randbytes(32))


def test_fuzz_c_parser_finds_exactly_the_intact_commands_and_the_loop_survives(c_parser, c_loop):
    phases = set()
    for rng in rounds():
        stream = random_stream(rng, *COMMAND)
        assert c_parser(stream) == b"".join(intact_frames(stream, *COMMAND))

        output = c_loop(damaged(rng, random_commands(rng), 0xC5, share=0.05))
        reports, _ = protocol.parse(output)
        assert len(reports) * 32 == len(output)
        phases |= {report.phase for report in reports}
    assert phases == set(Phase)


def test_fuzz_python_parser_finds_exactly_the_intact_reports_however_they_are_cut():
    for rng in rounds():
        stream = random_stream(rng, *REPORT)
        cuts = [0, *sorted(rng.sample(range(len(stream)), 500)), len(stream)]
        found, tail = [], b""
        for start, end in itertools.pairwise(cuts):
            reports, tail = protocol.parse(tail + stream[start:end])
            found += reports
            assert len(tail) < 32
        expected = [struct.unpack("<xBBBHHIfffI4x", f) for f in intact_frames(stream, *REPORT)]
        assert repr([tuple(report) for report in found]) == repr(expected)  # NaN != NaN


def test_a_command_is_laid_out_as_documented():
    frame = protocol.command(Kind.FEED, 0x10203, 0x0A0B0C0D, [1.0, -2.0])
    assert frame == sealed(bytes.fromhex("c5 04 0302 0d0c0b0a 0000803f 000000c0") + bytes(24))


def c_names(name):
    body = re.search(r"enum \{([^}]*)\} " + name, (FIRMWARE / "protocol.h").read_text())[1]
    return re.findall(r"\w+", body)


def test_c_and_python_number_their_names_alike():
    for name, members in (("kind_t", Kind), ("phase_t", Phase)):
        assert list(enumerate(c_names(name))) == [(m.value, m.name) for m in members]
    assert c_names("cause_t") == protocol.CAUSES


def test_every_fault_has_a_message_and_a_row_in_the_manual():
    manual = (FIRMWARE.parent / "docs" / "hardware.md").read_text()
    for code, name in enumerate(c_names("cause_t")[2:], 2):
        assert protocol.EXPLANATIONS[name]
        assert f"| {code} | `{name}` |" in manual


@settings(derandomize=True)
@given(st.integers(0, 2**32), st.integers(-32768, 32767))
def test_a_sequence_number_is_recovered_from_its_low_bits(near, step):
    assert protocol.unwrap((near + step) & 0xFFFF, near) == near + step
