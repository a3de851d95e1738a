"""Train mammography classifiers, evaluate them on held-out patients, and serve them.

The names in `__init__.pyi` are imported lazily, so that importing the package does not load TensorFlow.
"""

import lazy_loader

from mammo_tf import log  # noqa: F401 - installs the default handler before a caller can configure the logger

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
