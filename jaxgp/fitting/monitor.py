"""What the user sees of a running fit: its progress bar, its checkpoints and its best point."""

import copy
import logging
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from jaxgp.fitting.options import Effort
from jaxgp.fitting.record import Record
from jaxgp.fitting.storage.archive import check_writable, save

_PROGRESS_DELAY = 2.0  # seconds; quick fits show no bar
_CHECKPOINT_INTERVAL = 60.0  # seconds


class Monitor:
    """One for each call of `fit`, whatever stages and models that goes through."""

    def __init__(self, effort: Effort) -> None:
        if effort.checkpoint is not None:
            check_writable(effort.checkpoint)
        self.checkpoint, self.saved_at = effort.checkpoint, time.monotonic()
        self.least_loss = np.inf
        self.best_so_far: Callable[[], Record] | None = None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.bar = tqdm(
            desc="Fitting",
            unit=" steps",
            leave=False,
            disable=not (watched if effort.progress is None else effort.progress),
            delay=0 if effort.progress else _PROGRESS_DELAY,
        )

    def of_steps_only(self) -> "Monitor":
        """One that moves the same bar, for a fit to a few rows, which is not the one to resume."""
        other = copy.copy(self)
        other.least_loss, other.best_so_far = -np.inf, None
        return other

    def step(self) -> None:
        """Count a step, and save the best point if that is due."""
        self.bar.update()
        due = time.monotonic() > self.saved_at + _CHECKPOINT_INTERVAL
        if due and self.checkpoint is not None and self.best_so_far:
            self.save(self.best_so_far())

    def offer(self, loss: float, record: Callable[[], Record], latest: bool = False) -> None:
        """Remember how to record the best point yet; or the `latest`, if losses are estimates."""
        if latest or loss < self.least_loss:
            self.least_loss, self.best_so_far = loss, record
            self.bar.set_postfix_str(f"log-likelihood {-loss:.3f}", refresh=False)

    def save(self, record: Record) -> None:
        """Write any checkpoint. A failure is reported, but never costs the fit."""
        self.saved_at = time.monotonic()
        try:
            if self.checkpoint is not None:
                save(record, self.checkpoint)
        except (OSError, TypeError, ValueError) as error:
            message = f"The checkpoint {self.checkpoint} was not written: {error}"
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            except RuntimeWarning:  # the program turns warnings into errors
                logging.getLogger("jaxgp").warning(message)
