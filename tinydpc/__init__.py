"""tinydpc: from a measured log to a verified neural controller on a microcontroller."""

from pathlib import Path

# ROOT holds the six stages, firmware/ and examples/: this package once installed, and the
# repository in a checkout.
ROOT = Path(__file__).resolve().parent
if not (ROOT / "firmware").is_dir():
    ROOT = ROOT.parent
    __path__.append(str(ROOT))
