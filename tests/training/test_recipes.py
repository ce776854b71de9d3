"""The shipped configs, and the options that they need."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from builders import (
    FAMILIES,
    GOLDEN_DIRECTORY,
    TINY,
    assert_weights_bitwise_equal,
    create_small_model,
    create_tiny_config,
    format_config_flags,
    get_numpy_weights,
    mark_slow_except,
    read_metric_records,
    write_config,
)
from hypothesis import given
from hypothesis import strategies as st

import vit_jax
from vit_jax import UserError
from vit_jax.inference import datasets
from vit_jax.models.description import Description
from vit_jax.training.config import TrainConfig
from vit_jax.training.config_files import parse_config
from vit_jax.training.data import open_training_data
from vit_jax.training.muon import orthogonalize
from vit_jax.training.optimizers import create_optimizer
from vit_jax.training.phases import create_phases
from vit_jax.training.schedules import compute_learning_rate, get_hyperparameters, resolve_steps

FROM_SCRATCH = [
    "pretrain",
    "vit_pretrain:ViT-B/16,imagenet",
    "vit_pretrain:ViT-L/16,imagenet21k",
    "vit_pretrain:ViT-B/16,jft",
    "augreg_pretrain:ViT-B/16,medium1,0.1",
    "plain_vit",
    "deit",
    "deit:DeiT-Ti/16-distilled",
    "masked_patches",
    "mae",
    "dino",
]
REDUCED_TASK_OPTIONS = {
    "mae": {"mae.decoder_depth": 1, "mae.decoder_width": 16, "mae.decoder_heads": 2},
    "dino": {"dino.output_count": 16, "dino.hidden_width": 16, "dino.local_crop_size": 4},
}
BY_FAMILY = {
    "mixer": "Mixer-S/16",
    "gmlp": "gMLP-Ti/16",
    "fnet": "FNet-B/16",
    "swin": "Swin-T",
    "pvt": "PVT-Tiny",
    "cvt": "CvT-13",
    "t2t": "T2T-ViT-7",
    "ceit": "CeiT-T",
    "deepvit": "DeepViT-S",
    "perceiver": "Perceiver",
    "resnet": "LR-Net-26",
}
FINE_TUNING = [
    "finetune",
    "linear_probe",
    "vit:b16,cifar10",
    "vit_high_resolution:l16",
    "augreg:Ti_16",
]


def test_every_config_is_tested_and_states_its_published_result():
    tested = {name.partition(":")[0] for name in FROM_SCRATCH + FINE_TUNING + list(BY_FAMILY)}
    files = {x.stem: x.read_text() for x in (Path(__file__).parents[2] / "configs").glob("*.py")}
    assert files.keys() == tested | {"demo", "mixer_base16_cifar10", "regression"}
    assert all("published" in files[name].lower() for name in tested)


@pytest.mark.parametrize(
    "name", mark_slow_except(["pretrain", "finetune"], FROM_SCRATCH + FINE_TUNING)
)
def test_every_config_takes_steps_at_a_reduced_size_on_other_data(name, tmp_path, digits_run):
    fields = {"dataset": "digits", "batch": 12, "total_steps": 2, "warmup_steps": 1, "pp.crop": 8}
    fields |= {"base_lr": 1e-3, "pp.val": None, "pp.test": "test[:12]", "model.patch_size": 4}
    if name in FINE_TUNING:
        fields["pretrained"] = digits_run
    else:
        fields |= {f"model.{name}": value for name, value in (TINY | {"depth": 1}).items()}
    if "distilled" in name:
        fields["distill.teacher"] = digits_run
    fields |= REDUCED_TASK_OPTIONS.get(name, {})
    record = vit_jax.train(vit_jax.read_config(name, fields), tmp_path)
    expected_count = None if name == "dino" else 12  # DINO has no evaluator.
    assert (record["step"], record.get("eval/count")) == (2, expected_count)
    assert record["train/gradient_norm"] > 0
    assert vit_jax.load(tmp_path).spec.image_size == (8, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_FAMILY)
def test_each_familys_config_trains_a_small_one_from_scratch(name, tmp_path):
    fields = {"dataset": "digits", "batch": 12, "total_steps": 3, "warmup_steps": 1, "pp.crop": 16}
    fields |= {"base_lr": 1e-3, "pp.val": None, "pp.test": None, "report": False}
    fields |= {f"model.{x}": value for x, value in FAMILIES[BY_FAMILY[name]].items()}
    config = name if name == "perceiver" else f"{name}:{BY_FAMILY[name]}"
    record = vit_jax.train(vit_jax.read_config(config, fields), tmp_path)
    assert record["train/gradient_norm"] > 0
    assert (
        vit_jax.load(tmp_path).description.family == Description.from_name(BY_FAMILY[name]).family
    )


@pytest.mark.slow
def test_the_vision_transformer_command_line_trains_a_mixer(tmp_path, cli):
    shutil.copy(GOLDEN_DIRECTORY / "mixer.npz", tmp_path / "Mixer-B_16.npz")
    fields = {"pretrained_dir": tmp_path, "dataset": "digits", "pp.crop": 32, "batch": 32}
    fields |= {"pp.random_crop": "none", "pp.flip": False}  # They would change a digit.
    flags = format_config_flags(fields | {"total_steps": 400, "warmup_steps": 3})
    config = Path(__file__).parents[2] / "configs/mixer_base16_cifar10.py"
    cli("train", f"--config={config}", f"--workdir={tmp_path / 'run'}", *flags)
    assert read_metric_records(tmp_path / "run")[-1]["eval/top1"] > 0.5


def test_step_decay_matches_the_perceiver_schedule():
    config = resolve_steps(parse_config(vit_jax.read_config("perceiver")), 1024, 1000)
    rates = compute_learning_rate(config, np.array([0, 83, 84, 102, 119]))
    np.testing.assert_allclose(rates, [4e-3, 4e-3, 4e-4, 4e-5, 4e-6])


def test_lamb_matches_optax():
    rng = np.random.default_rng(0)
    arrays, gradients = ({"a.kernel": rng.normal(size=(3, 4)).astype("f")} for _ in range(2))
    fields = dict(total_steps=9, base_lr=0.1, weight_decay=0.2, grad_norm_clip=None)
    config = TrainConfig(optimizer="lamb", **fields)
    both = (
        create_optimizer(config, arrays, get_hyperparameters(config, 0)),
        optax.lamb(0.1, weight_decay=0.2),
    )
    actual, reference = (x.update(gradients, x.init(arrays), arrays)[0]["a.kernel"] for x in both)
    np.testing.assert_allclose(actual, reference, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        ("ViT-B/32,jft", (7, 8e-4, "linear", 0.1, 0, None)),
        ("ViT-H/14,jft", (14, 3e-4, "linear", 0.1, 0, None)),
        ("R50+ViT-L/32,jft", (7, 2e-4, "linear", 0.1, 0, None)),
        ("BiT-R152x2,jft", (7, 6e-4, "linear", 0.1, 0, None)),
        ("ViT-B/16,imagenet21k", (90, 1e-3, "linear", 0.03, 0.1, None)),
        ("ViT-L/16,imagenet", (300, 3e-3, "cosine", 0.3, 0.1, 1)),
    ],
)
def test_pre_training_is_table_3(arguments, row):
    x = vit_jax.read_config(f"vit_pretrain:{arguments}")
    actual = x.total_epochs, x.base_lr, x.decay_type, x.weight_decay, x.model.get("dropout", 0)
    assert (*actual, x.grad_norm_clip) == row
    assert (x.batch, x.warmup_steps, x.scales, x.optimizer) == (4096, 10_000, (1,), "adamw")


def test_deit_scales_the_learning_rate_with_the_batch_and_warms_up_for_five_epochs():
    config = resolve_steps(parse_config(vit_jax.read_config("deit", {"batch": "256"})), 25_600, 10)
    rates = compute_learning_rate(config, np.array([250, 500, 30_000]))
    np.testing.assert_allclose(rates, [1.25e-4, 2.5e-4, 1e-5], rtol=1e-4)


def test_reciprocal_square_root_decay_cools_down_to_zero():
    options = dict(warmup_steps=100, decay_type="rsqrt", cooldown_steps=400)
    config = TrainConfig(total_steps=2000, base_lr=1, **options)
    rates = compute_learning_rate(config, np.array([50, 100, 400, 1600, 1800, 2000]))
    np.testing.assert_allclose(rates, [0.5, 1, 0.5, 0.25, 0.5 / 18**0.5, 0], rtol=1e-5)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_newton_schulz_iteration_matches_optax(shape):
    matrices = np.random.default_rng(0).normal(size=(2, *shape)).astype("f")
    reference = optax.contrib.scale_by_muon()
    expected = [reference.update(x, reference.init(x))[0] for x in matrices]
    np.testing.assert_allclose(orthogonalize(matrices, "float32"), expected, atol=1e-4)


fractions = st.lists(st.floats(0.01, 0.99), max_size=6)


@given(fractions, fractions, st.integers(1, 500), st.sampled_from(["ViT-S/16", "R26+ViT-S/32"]))
def test_phases_cover_the_run_and_end_at_the_full_size(scales, rates, steps, name):
    config = TrainConfig(total_steps=steps, scales=(*scales, 1), patch_dropout=(*rates, 0))
    full = Description.from_name(name, image_size=(224, 384))
    phases = create_phases(config, full)
    assert [step for phase in phases for step in phase.steps] == list(range(steps))
    assert phases[-1].description == full
    assert all(min(phase.description.spec.grid) >= 6 for phase in phases)


@pytest.mark.slow
def test_progressive_resizing_with_muon_and_patch_dropout_learns_and_saves_the_full_size_model(
    tmp_path, cli
):
    fields = {"pp.crop": 32, "scales": "0.5,1", "patch_dropout": "0.3,0", "optimizer": "muon"}
    config = write_config(tmp_path, total_steps=200, batch=32, base_lr=2e-2, **fields)
    scores = json.loads(cli("train", "--config", config, "--workdir", tmp_path / "run", "--json"))
    assert "100 at 24x24 px, dropping 30%" in cli.stderr
    model = vit_jax.load(tmp_path / "run")
    assert (
        model.spec
        == Description.from_name(
            "ViT-Ti/4", image_size=32, num_classes=10, **TINY | {"depth": 1}
        ).spec
    )
    assert vit_jax.evaluate(model, "digits")["top1"] == scores["eval/top1"] > 0.6


def test_a_linear_probe_updates_only_the_head(digits_run, tmp_path):
    fields = dict(pretrained=digits_run, linear_probe=True, weight_decay=0.5)
    vit_jax.train(create_tiny_config(**fields, **{"model.head_bias": -3}), tmp_path)
    before, after = (get_numpy_weights(vit_jax.load(run)) for run in (digits_run, tmp_path))
    assert {x for x in before if before[x].tobytes() != after[x].tobytes()} == {
        "head.kernel",
        "head.bias",
    }
    np.testing.assert_allclose(after["head.bias"], -3, atol=0.05)


@pytest.mark.slow
def test_a_run_loads_its_best_weights_by_default_and_other_weights_on_request(tmp_path, cli):
    # Twenty images are overfitted long before the end.
    fields = {"pp.train": "train[:20]", "pp.val": "train[20:120]", "base_lr": 3e-2}
    fields |= dict(total_steps=240, eval_every=20, checkpoint_every=60, average_decay=0.99)
    vit_jax.train(create_tiny_config(weights="best", best_by="loss", **fields), tmp_path)
    losses = {x["step"]: x["val/loss"] for x in read_metric_records(tmp_path) if "val/loss" in x}
    best = min(losses, key=losses.get)
    assert best < 180
    assert {int(x.name) for x in (tmp_path / "checkpoints").iterdir()} == {best, 180, 240}

    def loss(*flags):
        return json.loads(
            cli("eval", tmp_path, "digits", "--split=train[20:120]", "--json", *flags)
        )["loss"]

    assert loss() == pytest.approx(losses[best], abs=1e-4)
    assert loss("--weights=last") == pytest.approx(losses[240], abs=1e-4)
    assert loss("--weights=average") not in (loss(), loss("--weights=last"))


def test_a_run_with_ema_evaluates_and_loads_the_ema_weights(tmp_path):
    record = vit_jax.train(
        create_tiny_config(total_steps=30, average_decay=0.9999, weights="average"), tmp_path
    )
    assert_weights_bitwise_equal(vit_jax.load(tmp_path), vit_jax.load(tmp_path, weights="average"))
    losses = [
        vit_jax.evaluate(vit_jax.load(tmp_path, weights=x), "digits")["loss"]
        for x in (None, "last")
    ]
    assert losses[1] != losses[0] == pytest.approx(record["eval/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("choice", "message"), [("best", "validation"), ("average", "average_decay")]
)
def test_weights_that_a_run_did_not_keep_are_refused(digits_run, cli_error, choice, message):
    assert message in cli_error("eval", digits_run, "digits", "--weights", choice)


MASKED_PATCHES = {"task": "masked-patches"}


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        (MASKED_PATCHES | {"distill.teacher": "x"}, "distill task"),
        (MASKED_PATCHES | {"label_smoothing": 0.1}, "label_smoothing task"),
        (MASKED_PATCHES | {"pp.augment": "light2"}, "pp.mixup task"),
        (MASKED_PATCHES | {"patch_dropout": 0.5}, "patch_dropout task"),
        (MASKED_PATCHES | {"model.name": "R26+ViT-S/32", "pp.crop": 32}, "task Hybrid"),
        (MASKED_PATCHES | {"model.channels": 4}, "masking.target channels"),
        ({"masking.rate": 0.15}, "masking task"),
        ({"task": "masked"}, "masked-patches"),
        ({"distill.kind": "soft"}, "distill.teacher"),
        ({"distill.teacher": "x", "distill.temperature": 3}, "distill.temperature distill.kind"),
        ({"distill.teacher": "x", "loss": "sigmoid"}, "distill.teacher loss"),
        ({"model.distillation": "head"}, "distillation distill.teacher"),
        ({"model.distillation": "head", "model.pool": "mean"}, "distillation pool"),
        ({"model.positions": "none", "model.positions_added": "each"}, "positions_added positions"),
        (
            {"model.positions": "relative", "scales": "0.5,1", "pp.crop": 64, "batch": 512},
            "scales positions",
        ),
        ({"model.positions": "relative", "patch_dropout": 0.5}, "patch_dropout positions"),
        ({"model.name": "AxialViT-Ti/4", "patch_dropout": 0.5}, "Axial patch_dropout"),
        ({"model.name": "AxialViT-Ti/4", "model.pool": "token"}, "pool mean"),
        ({"scales": "1,0.5"}, "scales"),
        ({"weights": "average"}, "weights average_decay"),
        ({"weights": "best"}, "weights pp.val"),
        ({"best_by": "eval/top1", "pp.train": "train[9:]", "pp.val": "train[:9]"}, "best_by top1"),
        ({"linear_probe": True}, "linear_probe pretrained"),
        ({"frozen": "patches,block.0"}, "frozen block.0 blocks.0"),
        ({"frozen": "*"}, "frozen"),
        ({"cooldown_steps": 7}, "cooldown_steps"),
        ({"rsqrt_timescale": 7}, "rsqrt_timescale decay_type"),
        ({"adam_beta2": 0.9, "optimizer": "sgd"}, "adam_beta2 sgd"),
        ({"fewshot.shots": "5,500"}, "500 shots"),
        ({"fsdp": 2}, "fsdp device"),
    ],
)
def test_conflicting_options_are_rejected_by_name_before_any_write(
    tmp_path, cli_error, fields, names
):
    run = tmp_path / "run"
    message = cli_error(
        "train", "--config", write_config(tmp_path), "--workdir", run, *format_config_flags(fields)
    )
    assert all(name in message for name in names.split()), message
    assert not run.exists()


def test_a_teacher_must_have_the_students_classes(tmp_path):
    vit_jax.convert(create_small_model("vit"), tmp_path / "teacher")
    with pytest.raises(UserError, match=r"distill\.teacher.*has no class '0'"):
        vit_jax.train(
            create_tiny_config(**{"distill.teacher": tmp_path / "teacher"}), tmp_path / "run"
        )


@pytest.mark.parametrize("name", ["plain_vit", "vit_high_resolution:h14"])
def test_imagenet_configs_ignore_exif_on_imagenet_alone(name, monkeypatch):
    digits = datasets.open_dataset("digits")
    monkeypatch.setattr(datasets, "open_dataset", lambda *_, **__: digits)
    for fields, upright in (({}, False), ({"dataset": "photos"}, True)):
        config = parse_config(vit_jax.read_config(name, fields))
        assert open_training_data(config)[0].pp.upright is upright
