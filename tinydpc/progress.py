"""A progress line with the time left."""

import sys
import time


class Progress:
    """Rewrites one line on a terminal; in a log, prints a line every 15 seconds."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self._began = self._shown = time.monotonic()
        self._live = sys.stderr.isatty()

    def show(self, done: int, detail: str) -> None:
        now = time.monotonic()
        if now - self._shown < (0.2 if self._live else 15):
            return
        self._shown = now
        left = (now - self._began) * (self.total - done) / max(done, 1)
        line = f"{self.label} {done}/{self.total}, {detail}, {left:.0f} s left"
        print(f"\r{line}\033[K" if self._live else line, end="\n"[self._live :], file=sys.stderr)

    def close(self) -> None:
        if self._live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
