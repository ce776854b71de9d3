"""The paper's pre-training (Table 3).

    vit-jax train --config=vit_pretrain:ViT-B/16,imagenet --workdir=DIR

The second argument is imagenet, imagenet21k or jft. For the last two, or to use the same settings
on other images, add --config.dataset. The paper does not state its loss or its crop, so these are
big_vision's.

Published ImageNet top-1 after fine-tuning at 384 px (Table 5):

                  B/32    B/16    L/32    L/16    H/14
    imagenet      73.38   77.91   71.16   76.53
    imagenet21k   81.28   83.97   80.99   85.15   85.13
    jft           80.73   84.15   84.37   87.12   88.04    (L/16 with total_epochs=14)
"""

from ml_collections import ConfigDict

from vit_jax import UserError

JFT_LEARNING_RATES = {
    **dict.fromkeys(["ViT-B/32", "ViT-B/16", "R50+ViT-B/32", "R50+ViT-B/16", "BiT-R101x1"], 8e-4),
    **dict.fromkeys(["ViT-L/32", "BiT-R152x1", "BiT-R152x2"], 6e-4),
    **dict.fromkeys(["ViT-L/16", "R50+ViT-L/16"], 4e-4),
    **dict.fromkeys(["BiT-R50x1", "BiT-R50x2"], 1e-3),
    "ViT-H/14": 3e-4,
    "R50+ViT-L/32": 2e-4,
}

# Epochs, peak learning rate, decay type, weight decay, dropout, and initial head bias.
SETTINGS = {
    "imagenet": (300, 3e-3, "cosine", 0.3, 0.1, -6.9),
    "imagenet21k": (90, 1e-3, "linear", 0.03, 0.1, -10.0),
    "jft": (7, None, "linear", 0.1, 0.0, -10.0),
}


def get_config(arguments: str = "") -> ConfigDict:
    model, _, data = arguments.replace(" ", "").partition(",")
    if data not in SETTINGS or (data == "jft" and model not in JFT_LEARNING_RATES):
        raise UserError(
            f"Write vit_pretrain:MODEL,DATA, where DATA is one of {', '.join(SETTINGS)}. "
            f"For jft, the paper has learning rates for {', '.join(JFT_LEARNING_RATES)}."
        )
    epochs, learning_rate, decay_type, weight_decay, dropout, head_bias = SETTINGS[data]

    config = ConfigDict()
    config.dataset = "imagenet2012" if data == "imagenet" else None
    config.pp = dict(train="train[:99%]", val="train[99%:]", crop=224)
    config.pp.update(random_crop="inception", flip=True, resize="short-side", crop_fraction=0.875)

    config.model = dict(name=model)
    if "ViT" in model:
        config.model.update(pre_logits=True, dropout=dropout, head_bias=head_bias)
    config.loss = "sigmoid"

    config.optimizer = "adamw"
    config.batch = 4096
    config.total_epochs = 14 if (model, data) == ("ViT-H/14", "jft") else epochs
    config.warmup_steps = 10_000
    config.base_lr = learning_rate or JFT_LEARNING_RATES[model]
    config.decay_type = decay_type
    config.weight_decay = weight_decay
    config.grad_norm_clip = 1.0 if data == "imagenet" else None
    config.eval_every = 2500
    return config
