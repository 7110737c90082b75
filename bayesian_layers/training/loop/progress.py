"""Shows one method's training: a progress bar in a terminal, or one line in a pipe or a log."""

import sys
import time
from typing import Any, Self

import keras
from tqdm import tqdm

_BAR = "{desc:<14} {percentage:3.0f}%|{bar:10}| {elapsed}<{remaining}{postfix}"
_SECONDS_BETWEEN_LINES = 300  # So that the log of a long run shows that it is alive.


def say(line: str) -> None:
    """Prints a line, above the progress bar if there is one."""
    if sys.stdout.isatty():
        tqdm.write(line)
    else:
        print(line, flush=True)


class Progress(keras.callbacks.Callback):
    """A context around a method's training, and a callback for each `fit` inside it.

    Args:
        quiet_seconds: nothing is shown until training has taken this long.
    """

    def __init__(self, method: str, quiet_seconds: float = 0.0) -> None:
        super().__init__()
        self._method, self._quiet_seconds = method, quiet_seconds
        self._started = self._printed_at = time.monotonic()
        self._bar: Any = None
        self._epoch, self._validation = 0, ""
        self._steps_done = self._steps_of_earlier_fits = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if self._bar is not None:
            if not error:  # Training may have stopped early.
                self._bar.total = self._bar.n
            self._bar.close()
        elif not error and self.is_shown:
            say(f"{self._method}  trained in {time.monotonic() - self._started:,.0f} s")

    def followed_by(self, name: str) -> "Progress":
        """For more training in the same call, so that the quiet time does not begin again."""
        return Progress(name, self._quiet_seconds - (time.monotonic() - self._started))

    @property
    def is_shown(self) -> bool:
        return time.monotonic() - self._started >= self._quiet_seconds

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps_of_earlier_fits, self._validation = self._steps_done, ""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._show(0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._show(batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_mse" in logs:
            name, value = "RMSE", logs["val_mse"] ** 0.5
        else:
            name, value = ("NLL", logs["val_nll"]) if "val_nll" in logs else ("loss", logs["val_loss"])
        self._validation = f", validation {name} {value:.3g}"
        self._show(self.params["steps"])

    def _show(self, step: int) -> None:
        epochs, steps = self.params["epochs"], self.params["steps"]
        self._steps_done = self._steps_of_earlier_fits + self._epoch * steps + step
        if not self.is_shown:
            return
        text = f"epoch {self._epoch + 1}/{epochs}{self._validation}"
        if sys.stdout.isatty():
            self._draw(self._steps_of_earlier_fits + epochs * steps, text)
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            say(f"{self._method}  {text}")

    def _draw(self, total: int, text: str) -> None:
        if self._bar is None:
            self._bar = tqdm(
                desc=self._method,
                total=total,
                initial=self._steps_done,
                file=sys.stdout,
                bar_format=_BAR,
                dynamic_ncols=True,
            )
        self._bar.total = total
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(self._steps_done - self._bar.n)
