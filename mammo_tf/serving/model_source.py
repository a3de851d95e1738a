"""The location of a model, from which any process can load it or connect to it."""

from pathlib import Path
from typing import NamedTuple

from mammo_tf.serving.client import RemoteModel
from mammo_tf.serving.protocol import Model
from mammo_tf.serving.tls import Tls


class ModelSource(NamedTuple):
    """A version directory or a server's HOST:PORT, and the other arguments of `RemoteModel`."""

    location: Path | str
    name: str | None
    tls: Tls | None
    timeout: float

    def load(self) -> Model:
        """Load the model in process, which imports TensorFlow, or connect to its server."""
        if isinstance(self.location, str):
            return RemoteModel(self.location, self.name, self.tls, self.timeout)
        from mammo_tf.serving.loading import LoadedModel

        return LoadedModel(self.location)
