"""The pre-training of "How to train your ViT?" (AugReg; Steiner et al., 2021).

    vit-jax train --config=augreg_pretrain:ViT-B/16,medium1 --workdir=DIR

The second argument is an augmentation, from none to strong2. A third, such as 0.1, is the rate
of both dropout and stochastic depth. The study also tries weight_decay=0.03.

Published ImageNet top-1, from ImageNet-21k and fine-tuned at 384 px: S/16 with light1 and weight
decay 0.03, 83.73; B/16 with medium1, 85.49; L/16 with strong1, 85.59.
"""

from ml_collections import ConfigDict

from vit_jax import UserError


def get_config(arguments: str = "") -> ConfigDict:
    model, *settings = arguments.replace(" ", "").split(",")
    if len(settings) not in (1, 2):
        raise UserError("Write augreg_pretrain:MODEL,AUGMENTATION, such as ViT-B/16,medium1.")
    augmentation, drop_rate = [*settings, 0.0][:2]

    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(train="train[:99%]", val="train[99%:]", crop=224)
    config.pp.update(random_crop="inception", flip=True, resize="short-side", crop_fraction=0.875)
    config.pp.augment = augmentation

    config.model = dict(name=model, dropout=drop_rate, stochastic_depth=drop_rate)
    config.model.head_bias = -6.9  # For ImageNet-21k, -10.
    config.loss = "sigmoid"

    config.optimizer = "adamw"
    config.batch = 4096
    config.total_epochs = 300
    config.warmup_steps = 10_000
    config.base_lr = 1e-3
    config.decay_type = "cosine"
    config.weight_decay = 0.1
    config.grad_norm_clip = 1.0
    config.eval_every = 2500
    return config
