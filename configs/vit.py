"""The paper's fine-tuning (Table 4), with the choices of the released code.

    vit-jax train --config=vit:b16,cifar10 --workdir=DIR

Published for B/16 from ImageNet-21k: CIFAR-10 98.95, CIFAR-100 91.67, ImageNet 83.97.
"""

from ml_collections import ConfigDict

from vit_jax import UserError

WEIGHTS = {
    "b16": "ViT-B_16",
    "b32": "ViT-B_32",
    "l16": "ViT-L_16",
    "l32": "ViT-L_32",
    "h14": "ViT-H_14",
    "r50_b16": "R50+ViT-B_16",
    "r50_l32": "R50+ViT-L_32",
}

# Steps, warm-up steps, the percentage of `train` that is trained on, and the test split.
DATASETS = {
    "cifar10": (10_000, 500, 98, "test"),
    "cifar100": (10_000, 500, 98, "test"),
    "imagenet2012": (20_000, 500, 99, "validation"),
    "oxford_iiit_pet": (500, 100, 90, "test"),
    "oxford_flowers102": (500, 100, 90, "test"),
}


def get_config(arguments: str = "") -> ConfigDict:
    model, _, dataset = arguments.replace(" ", "").partition(",")
    if model not in WEIGHTS or dataset not in DATASETS:
        raise UserError(
            f"Write vit:MODEL,DATASET, not vit:{arguments}. MODEL is one of {', '.join(WEIGHTS)}; "
            f"DATASET is one of {', '.join(DATASETS)}. For other data, add --config.dataset."
        )
    steps, warmup_steps, percentage, test = DATASETS[dataset]

    config = ConfigDict()
    config.dataset = dataset
    config.pretrained = WEIGHTS[model]
    config.pretrained_dir = "gs://vit_models/imagenet21k"

    config.pp = ConfigDict()
    config.pp.train = f"train[:{percentage}%]"
    config.pp.val = f"train[{percentage}%:]"
    config.pp.test = test
    config.pp.crop = 384
    config.pp.random_crop = "inception"
    config.pp.flip = True
    config.pp.resize = "squash"
    config.pp.crop_fraction = 1.0
    config.pp.filter = "bilinear"

    config.optimizer = "sgd"
    config.optim_dtype = "bfloat16"
    config.batch = 512
    config.total_steps = steps
    config.warmup_steps = warmup_steps
    config.base_lr = 0.01 if (model, dataset) == ("b16", "cifar10") else 0.03
    config.decay_type = "cosine"
    config.grad_norm_clip = 1.0
    config.eval_every = 1000
    return config
