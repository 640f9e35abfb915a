"""firmware/get-compiler.sh, with stand-ins for apt-get and dpkg-deb that use no network."""

import os
import subprocess

import pytest

from tinydpc import ROOT

# A package is a shell script that makes its files in the current folder.
APT_GET = """for word; do [ ! -f "$ARCHIVE/$word.deb" ] || cp "$ARCHIVE/$word.deb" .; done"""
DPKG_DEB = """[ -f "$2" ] && mkdir -p "$3/usr/bin" && (cd "$3" && sh "../$2")"""
COMPILER = """cd usr/bin
echo '! grep -q stdint.h || [ -f "${0%/*}/../stdint.h" ]' > arm-none-eabi-gcc
chmod +x arm-none-eabi-gcc
"""
HEADER = "touch usr/stdint.h\n"


@pytest.mark.parametrize(
    "compiler, picolibc, files",
    [
        (HEADER + COMPILER, "touch usr/needless", ["bin", "stdint.h"]),
        (COMPILER, HEADER, ["bin", "stdint.h"]),
        (COMPILER, "", []),
    ],
    ids=["own stdint.h", "picolibc's", "none"],
)
def test_a_compiler_is_kept_only_with_a_stdint_h(compiler, picolibc, files, tmp_path):
    scripts = {"apt-get": APT_GET, "dpkg-deb": DPKG_DEB}
    scripts |= {"gcc-arm-none-eabi.deb": compiler, "picolibc-arm-none-eabi.deb": picolibc}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "ARCHIVE": str(tmp_path)}
    command = ["sh", ROOT / "firmware" / "get-compiler.sh", tmp_path / "tools"]
    said = subprocess.check_output(command, env=env, text=True)
    assert sorted(path.name for path in tmp_path.glob("tools/usr/*")) == files
    assert ("did not work" in said) == (not files)
