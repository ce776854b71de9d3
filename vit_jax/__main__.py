"""`python -m vit_jax` is equivalent to `vit-jax`."""

import sys

from vit_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
