"""`python -m vit_jax.main --workdir=DIR --config=CONFIG` is equivalent to `vit-jax train`."""

import sys

from vit_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
