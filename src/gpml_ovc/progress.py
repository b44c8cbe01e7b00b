"""A one-line progress display that stays silent for short jobs."""

import sys
import time
from typing import Self

QUIET_SECONDS = 3.0


class Progress:
    """Call it after each step with the loss and, for a bar, the share done. It uses stderr."""

    def __init__(self, title: str, enabled: bool = True) -> None:
        self.title, self.enabled = title, enabled
        self.steps, self.shown = 0, False
        self.started = time.monotonic()
        self.next_report = self.started + QUIET_SECONDS

    def __call__(self, loss: float | None, done: float | None = None) -> None:
        self.steps += 1
        now = time.monotonic()
        if self.enabled and now >= self.next_report:
            self.shown = sys.stderr.isatty()  # a terminal gets one line, rewritten; a log, many
            self.next_report = now + (0.2 if self.shown else 5.0)
            bar = "" if done is None else f" [{'#' * round(20 * done):<20}]"
            score = "" if loss is None else f", loss {loss:.4f}"
            line = f"{self.title}{bar}: step {self.steps}{score}, {now - self.started:.0f} s"
            text = f"\r{line:<79}" if self.shown else line + "\n"
            print(text, end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.shown:
            print(file=sys.stderr)
