"""The `jitattn` logger. Its level is a setting."""

import logging
import os
import sys

logger = logging.getLogger("jitattn")
_said: set[str] = set()


class _Stderr(logging.Handler):
    """Speaks only where the application has set up no logging, so that no line appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            sys.stderr.write(f"jitattn {record.levelname.lower()}: {record.getMessage()}\n")


logger.addHandler(_Stderr())


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        logger.warning("%s", message)


def rank() -> str:
    """This process's place in a distributed job, as torchrun, Slurm or Open MPI gave it."""
    variables = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    return next((os.environ[name] for name in variables if name in os.environ), "0")
