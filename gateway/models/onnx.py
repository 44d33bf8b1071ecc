"""onnxruntime as the gateway's own small models use it."""

from pathlib import Path
from typing import Any


def one_thread_session(path: Path) -> Any:
    import onnxruntime  # 30 MB that a gateway without voice detection need not hold.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
