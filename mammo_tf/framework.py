"""Configured imports of TensorFlow and, lazily, Keras, with their start-up logs suppressed."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the default reserves all GPU memory
# TensorFlow leaves oneDNN off on some processors where it nearly doubles training speed.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Native code logs to descriptor 2 before it reads any log level.
sys.stderr.flush()
_stderr_descriptor = os.dup(2)
# TensorFlow imports Keras unless that import fails. Block it, as a loaded export does not need Keras.
_is_keras_deferred = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
try:
    with open(os.devnull, "wb") as _devnull:  # noqa: PTH123
        os.dup2(_devnull.fileno(), 2)
    import tensorflow as tf

    tf.config.list_physical_devices()
finally:
    if _is_keras_deferred:
        del sys.modules["keras"]
    os.dup2(_stderr_descriptor, 2)
    os.close(_stderr_descriptor)

tf.get_logger().setLevel("ERROR")


def __getattr__(name: str) -> Any:
    if name != "keras":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(name)


def to_tf_dataset(values: object) -> tf.data.Dataset:
    """Return `Dataset.from_tensor_slices(values)` with autotuning disabled.

    The autotuning thread can miss the end of a stream, and then sleep for up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(values).with_options(options)


__all__ = ["keras", "tf", "to_tf_dataset"]
