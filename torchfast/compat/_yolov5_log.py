"""Writes the messages of the YOLOv5 adapter to YOLOv5's own logger, on rank 0 only."""

import logging
import os

from torchfast.common import _ranks

log = logging.getLogger("torchfast.compat.yolov5")


def find_logger() -> logging.Logger:
    """Returns the logger that YOLOv5 set up, or else ours. YOLOv5's root logger has no handler.

    YOLOv5 7.0 names its logger "yolov5", and master uses the logger of the package ultralytics.
    """
    theirs = map(logging.getLogger, ("yolov5", "ultralytics"))
    return next((logger for logger in theirs if logger.handlers), log)


def is_rank_zero() -> bool:
    # YOLOv5 selects its device before the process group exists, when only RANK gives the rank.
    return _ranks.rank() == 0 and os.environ.get("RANK", "0") in ("-1", "0")


def show(text: str) -> None:
    if is_rank_zero():
        find_logger().info(text)  # on Windows, 7.0 replaces `info` with a function of one argument
