"""The launcher's own messages."""

import logging
import sys


def start_logging(level: str, prefix: str = "zeroimpl run") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"{prefix}: %(message)s"))
    logger = logging.getLogger("zeroimpl.launch")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
