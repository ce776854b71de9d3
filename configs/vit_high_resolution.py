"""Table 2's fine-tuning on ImageNet: L/16 at 512 px or H/14 at 518, with Polyak averaging.

    vit-jax train --config=vit_high_resolution:l16 --workdir=DIR

Published top-1: L/16 85.30 from ImageNet-21k, whose weights this starts from. From JFT, whose
weights are private, L/16 87.76 and H/14 88.55.
"""

from ml_collections import ConfigDict

import vit_jax

SIZES = {"l16": 512, "h14": 518}


def get_config(model: str = "") -> ConfigDict:
    if model not in SIZES:
        raise vit_jax.UserError("Write vit_high_resolution:l16 or vit_high_resolution:h14.")
    config = vit_jax.read_config(f"vit:{model},imagenet2012", {"pp.crop": SIZES[model]})
    config.pp.test = "auto"
    config.average_decay = 0.9999
    config.weights = "average"
    return config
