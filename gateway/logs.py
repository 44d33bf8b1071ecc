import logging
import sys


def start_logging(level: str = "info") -> None:
    logging.basicConfig(
        stream=sys.stderr,
        level=logging.WARNING,
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
    )
    logging.getLogger("gateway").setLevel(level.upper())
    # It logs a traceback for every port scan and every connection that stalls.
    logging.getLogger("websockets").setLevel(logging.CRITICAL)
