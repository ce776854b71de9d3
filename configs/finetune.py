"""Fine-tunes any pretrained model on your own images, with defaults that fit a laptop.

    vit-jax train --config=finetune --config.dataset=DIRECTORY --workdir=DIR

The number of steps follows from the data and covers at least one epoch. The image size follows
from the weights. This recipe is not a published one:
docs/performance.md has what was measured.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.pretrained = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"

    config.pp = ConfigDict()
    config.pp.random_crop = "none"  # To reduce overfitting in a long run, try "mild".
    config.pp.flip = True  # Disable for text, digits and other orientation-dependent classes.
    config.pp.resize = "squash"  # Evaluation sees the whole image, as training does.
    config.pp.crop_fraction = 1.0

    config.scales = (5 / 7,) * 7 + (1.0,)  # 160 px, and the last eighth at 224.

    config.optimizer = "adamw"
    config.batch = 16
    config.base_lr = 1.2e-4
    config.decay_type = "linear"
    config.layer_decay = 0.85
    config.head_lr_factor = 16.0
    return config
