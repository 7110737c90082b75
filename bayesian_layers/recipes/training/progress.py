"""Progress: one line that is rewritten on a terminal, or a line for each epoch in a log."""

import shutil
import sys
import time
from typing import Any

import keras


class Progress(keras.callbacks.Callback):
    """Shows the epoch, the step, the loss and the latest validation score, after `quiet_seconds`."""

    def __init__(self, label: str, quiet_seconds: float = 0.0) -> None:
        super().__init__()
        self._label, self._live = label, sys.stdout.isatty()
        self._epoch, self._shown_at, self._validation = 0, 0.0, ""
        self._quiet_until = time.monotonic() + quiet_seconds

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if time.monotonic() - self._shown_at > (0.2 if self._live else 60):
            self._show(f"step {batch + 1}/{self.params['steps']}  loss {float(logs['loss']):.4f}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_mse" in logs:
            name, value = "RMSE", logs["val_mse"] ** 0.5
        else:
            name, value = ("NLL", logs["val_nll"]) if "val_nll" in logs else ("loss", logs["val_loss"])
        self._validation = f"  validation {name} {value:.4g}"
        self._show(f"loss {logs['loss']:.4f}")

    def on_train_end(self, logs: Any = None) -> None:
        if self._live and self._shown_at:
            print()

    def _show(self, text: str) -> None:
        if time.monotonic() < self._quiet_until:
            return
        self._shown_at = time.monotonic()
        line = f"{self._label}  epoch {self._epoch}/{self.params['epochs']}  {text}{self._validation}"
        if self._live:
            width = shutil.get_terminal_size().columns - 1
            print(line[:width].ljust(width), end="\r", flush=True)
        else:
            print(line, flush=True)
