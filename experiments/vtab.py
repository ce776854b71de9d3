"""VTAB-1k (Table 9): one fine-tuning recipe on 19 tasks of 1,000 training images each.

    vit-jax sweep vtab --workdir=DIR --scale=paper --set weights=MODEL

At `paper` the tasks come from TFDS. --set tasks=vtab/dtd,DIRECTORY selects other tasks.
"""

from vit_jax.sweeps import Experiment, Stage, Table, cases, presets, seeds

# For L/16 from ImageNet-21k. The score is the mean of all 19.
TABLE_9 = {
    "natural": dict(
        caltech101=90.8, cifar100=84.1, dtd=74.1, flowers102=99.3, pets=92.7, sun397=61.0, svhn=80.9
    ),
    "specialized": dict(camelyon=82.5, eurosat=95.6, resisc45=85.2, retinopathy=75.3),
    "structured": dict(
        clevr_count=70.3,
        clevr_distance=56.1,
        dmlab=41.9,
        dsprites_location=74.7,
        dsprites_orientation=64.9,
        kitti_distance=79.9,
        smallnorb_azimuth=30.5,
        smallnorb_elevation=41.7,
    ),
}
TASKS = {task: top1 for group in TABLE_9.values() for task, top1 in group.items()}


def get_experiment(scale: str, weights: str = "", tasks: str = "") -> Experiment:
    default_tasks = presets.select_by_scale(
        scale, [], ["cifar100", "eurosat", "smallnorb_elevation"], [*TASKS]
    )
    names = presets.parse_list_option(
        tasks, [f"vtab/{task}" for task in default_tasks] or ["digits"]
    )
    if scale == "paper":
        settings = {"config": "vit:l16,cifar100", "total_steps": 2500, "warmup_steps": 200}
        settings |= {"pp.random_crop": "none", "pp.flip": False}  # They would change some labels.
    else:
        settings = presets.get_short_fine_tuning_settings(scale)
    if weights or scale == "small":
        settings |= {"pretrained": weights or presets.TINY} | ({} if weights else {"pp.crop": 128})
    pretrain_stage = None
    if scale == "smoke" and not weights:
        pretrain_stage = Stage(
            "pretrain",
            presets.get_pretraining_settings(scale) | presets.get_default_vit_settings(scale),
        )

    def task(source: str) -> dict:
        is_vtab = source.startswith("vtab/")
        return {"dataset": source, "pp.train": "train+validation" if is_vtab else "train[:1000]"}

    axes = [cases("task", {name: task(source) for name, source in names.items()})]
    settings |= {"base_lr": 0.01, "pp.val": "none", "pp.test": "auto", "eval_every": None}
    test = Stage(
        "test", settings, [*axes, seeds(3 if scale == "paper" else 1)], after=pretrain_stage
    )
    published = {name: {"L/16": top1} for name, top1 in (TASKS | {"mean": 72.72}).items()}
    views = [
        Table(title="Table 9", stage="test", rows="task", paper=published, paper_metric="top-1"),
        Table(title="The mean over the tasks", stage="test"),
    ]
    return Experiment("VTAB-1k", [pretrain_stage, test] if pretrain_stage else [test], views)
