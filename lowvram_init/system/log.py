"""The logger and the progress bar."""

import logging
import sys

from tqdm import tqdm


class _UnlessConfigured(logging.Handler):
    """Writes to stderr until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
            tqdm.write(f"[lowvram] {level}{self.format(record)}", file=sys.stderr)


logger = logging.getLogger("lowvram_init")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class ByteProgress(tqdm):
    """A bar that counts bytes, and writes seldom where it goes to a log."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the load

    def __init__(self, total: int, label: str = "Loading weights", initial: int = 0) -> None:
        pause = 0.2 if sys.stderr.isatty() else 5.0
        super().__init__(
            total=total, desc=label, initial=initial, unit="B", unit_scale=True, unit_divisor=1024, mininterval=pause
        )
