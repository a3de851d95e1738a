"""`python -m mammo_tf.train`, the same as `mammo-tf train`."""

import sys

from mammo_tf.cli import start

if __name__ == "__main__":
    sys.exit(start(["train"]))
