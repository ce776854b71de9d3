"""Section 4.6: fine-tuning after masked patch prediction, after labels, and from scratch.

    vit-jax sweep self_supervision --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT, and the target is ImageNet. At the other scales, the target is
1% of the labels of `data`.
"""

from vit_jax.sweeps import Experiment, Stage, Table, cases, presets

# The paper reports the other two relative to masked patches: -2 and +4 points.
SECTION_4_6 = {"from scratch": 77.9, "masked patches": 79.9, "labels": 83.9}


def get_experiment(scale: str, data: str = "") -> Experiment:
    pretraining = presets.get_pretraining_settings(scale, data) | presets.get_default_vit_settings(
        scale
    )
    masked = {"config": "masked_patches"} if scale == "paper" else {"task": "masked-patches"}
    if scale == "paper":
        scratch = {"config": "vit_pretrain:ViT-B/16,imagenet"}
        target = {"config": "vit:b16,imagenet2012"}
    else:
        low_data_settings = {
            "pp.train": "train[:1%]" if scale == "small" else "train[:10%]",
            "batch": 32,
        }
        scratch = pretraining | low_data_settings
        target = {name: x for name, x in scratch.items() if name != "model"} | {"base_lr": 1e-3}
    # As in Table 5, "from scratch" pre-trains on the target dataset.
    initializations = {
        "from scratch": scratch,
        "masked patches": pretraining | masked,
        "labels": pretraining,
    }
    pretrain_stage = Stage("pretrain", axes=[cases("start", initializations)])
    view = Table(
        title="Section 4.6",
        stage="test",
        rows="start",
        paper={start: {"B/16": top1} for start, top1 in SECTION_4_6.items()},
        paper_metric="ImageNet top-1",
    )
    finding = "masked patches gain 2 points over no pre-training, and trail labels by 4."
    return Experiment(
        "Self-supervision",
        [pretrain_stage, Stage("test", target, after=pretrain_stage)],
        [view],
        finding,
    )
