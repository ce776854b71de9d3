"""SGD on ImageNet for a ResNet with BatchNorm, and with or without attention.

    vit-jax train --config=resnet:SASA-ResNet-50 --workdir=DIR

Published top-1: ResNet-50 76.4, AA-ResNet-50 77.7, LR-Net-50 77.3, SASA-ResNet-50 77.6,
AxialResNet-S 77.5, SAN19-pairwise 76.9 and SAN19-patchwise 78.2. Non-local and criss-cross blocks
were published for video and segmentation, so they take the plain ResNet's recipe.
"""

from ml_collections import ConfigDict

# By model name prefix: epochs, warmup epochs, batch size, learning rate per 256 images, epochs
# of tenfold decay (None for cosine decay), and label smoothing.
RECIPES = {
    "aa-": (100, 5, 4096, 0.128, (30, 60, 80, 90), 0.0),
    "lr-": (110, 5, 1024, 0.1, (50, 80, 100), 0.0),
    "sasa-": (130, 10, 4096, 0.1, None, 0.1),
    "axial": (130, 10, 1024, 0.1, None, 0.1),
    "san": (100, 0, 256, 0.1, None, 0.1),
    "": (90, 5, 256, 0.1, (30, 60, 80), 0.0),
}


def get_config(model: str = "ResNet-50") -> ConfigDict:
    recipe = next(RECIPES[prefix] for prefix in RECIPES if model.lower().startswith(prefix))
    epochs, warmup, batch, learning_rate, drops, smoothing = recipe

    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.pp.update(resize="short-side", crop_fraction=0.875, random_crop="inception", flip=True)
    config.model = dict(name=model)
    config.label_smoothing = smoothing

    config.optimizer = "sgd"
    config.batch = batch
    config.total_epochs = epochs
    config.warmup_epochs = warmup
    config.base_lr = learning_rate * config.get_ref("batch") / 256
    config.decay_type = "step" if drops else "cosine"
    if drops:
        config.drops = tuple(epoch / epochs for epoch in drops)
    # The papers add 1e-4 of the weights to the gradient, which momentum then multiplies by ten.
    config.weight_decay = 1e-3
    config.grad_norm_clip = None
    config.eval_every = 2500
    return config
