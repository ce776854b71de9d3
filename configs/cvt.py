"""CvT's training on ImageNet (Wu et al., 2021), with DeiT's augmentation.

    vit-jax train --config=cvt:CvT-13 --workdir=DIR

Published top-1 of CvT-13 and CvT-21: 81.6 and 82.5. The paper states a learning rate of 0.02,
ten times DeiT's at this batch size. This config uses DeiT's.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config(model: str = "CvT-13") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.pp.repeats = 1
    config.batch = 2048
    config.base_lr = 5e-4 * config.get_ref("batch") / 512
    config.weight_decay = 0.05 if model == "CvT-13" else 0.1
    config.average_decay = None
    return config
