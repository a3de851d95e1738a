"""In-process loading of an exported model."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from typing_extensions import override

from mammo_tf.errors import ImageError, InputError
from mammo_tf.framework import tf
from mammo_tf.serving.apis import apis
from mammo_tf.serving.protocol import Model, Outputs, parse_rejection_reason, to_array
from mammo_tf.serving.versions import WARM_UP_FILE, check_format, find_version, get_name_and_version


class LoadedModel(Model):
    """An exported model in a graph-mode session, as in TensorFlow Serving."""

    def __init__(self, directory: Path) -> None:
        self.directory = find_version(directory)
        self.name, self.version = get_name_and_version(self.directory)
        try:
            check_format(self.directory)
            self._session, meta_graph = load_session(self.directory)
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            raise InputError(f"The model in {self.directory} is damaged and cannot be loaded.") from error
        self.signatures: dict[str, Any] = dict(meta_graph.signature_def)
        # A signature's first run optimises its graph, and concurrent runs would each repeat that work.
        self._first_run_locks = {name: threading.Lock() for name in self.signatures}
        if "raw" not in self.signatures:
            raise InputError(f"The model in {self.directory} was not exported by mammo-tf.")

    def warm_up(self) -> list[Outputs]:
        """Replay the export's warm-up requests, and return their outputs."""

        def replay_record(record: tf.Tensor) -> Outputs:
            request = apis.prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
            inputs = {key: tf.make_ndarray(tensor) for key, tensor in request.inputs.items()}
            return self.run(request.model_spec.signature_name, inputs)

        path = self.directory / WARM_UP_FILE
        with ThreadPoolExecutor() as pool:
            return list(pool.map(replay_record, tf.data.TFRecordDataset(str(path)) if path.is_file() else ()))

    @override
    def run(self, signature: str, inputs: Mapping[str, Any]) -> Outputs:
        definition = self.signatures[signature]
        fetches = {key: output.name for key, output in definition.outputs.items()}
        feeds = {definition.inputs[key].name: to_array(values) for key, values in inputs.items()}
        try:
            with self._first_run_locks.get(signature) or nullcontext():
                outputs: Outputs = self._session.run(fetches, feeds)
                self._first_run_locks.pop(signature, None)
        except tf.errors.InvalidArgumentError as error:
            raise ImageError(parse_rejection_reason(error.message)) from error
        except ValueError as error:  # an input of the wrong rank
            raise ImageError(str(error)) from error
        return outputs


def load_session(directory: Path) -> tuple[tf.compat.v1.Session, Any]:
    """Load the SavedModel in `directory` into a new session, and return the session and its MetaGraphDef."""
    # Each function is optimised on its first call, so a whole-graph pass would only add load time.
    config = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        return session, tf.compat.v1.saved_model.load(session, ["serve"], str(directory))
