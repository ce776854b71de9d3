"""A small offline example: pre-trains on 8 px digits, then fine-tunes at 16 px."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = "digits"
    config.model = dict(name="ViT-Ti/4", depth=3, width=64, mlp_width=128, heads=4, channels=1)
    config.pp = dict(crop=16, random_crop="none", flip=False)
    config.dtype = "float32"

    config.optimizer = "adamw"
    config.batch = 64
    config.total_steps = 600
    config.base_lr = 2e-3
    config.weight_decay = 0.1

    # Overrides for the first stage, which runs in WORKDIR/first_stage.
    config.first_stage = dict(total_steps=700, base_lr=3e-3, pp=dict(crop=8))
    return config
