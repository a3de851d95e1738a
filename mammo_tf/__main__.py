"""`python -m mammo_tf`, the same as `mammo-tf`."""

import sys

from mammo_tf.cli import start

if __name__ == "__main__":
    sys.exit(start())
