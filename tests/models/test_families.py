"""Properties that every model family must have."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import (
    FAMILIES,
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_gradient_fn,
    create_random_pixels,
    create_small_family_model,
    create_tiny_config,
    format_config_flags,
    get_numpy_weights,
    mark_slow_except,
    read_train_losses,
    wait_for_success,
)

import vit_jax
from vit_jax import UserError
from vit_jax.models import registry, weights
from vit_jax.models.description import Description
from vit_jax.runtime import sharding
from vit_jax.training.compilation import compile_step
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_task
from vit_jax.training.parameter_groups import get_layer_depths
from vit_jax.training.program import TrainProgram
from vit_jax.training.schedules import get_hyperparameters, resolve_steps
from vit_jax.training.step import create_train_step

# In millions, from each paper or its authors' code. docs/families.md explains the other four.
PUBLISHED_PARAMETER_COUNTS = {
    **{"Mixer-B/16": 59.88, "Mixer-B/32": 60.29, "Mixer-L/16": 208.2, "Mixer-H/14": 431},
    **{"gMLP-Ti/16": 5.9, "gMLP-S/16": 19.5, "gMLP-B/16": 73.4},
    **{"Swin-T": 28.29, "Swin-S": 49.61, "Swin-B": 87.77, "Swin-L": 196.7},
    **{"PVT-Tiny": 13.2, "PVT-Small": 24.5, "PVT-Medium": 44.2, "PVT-Large": 61.4},
    **{"CvT-13": 19.98, "CvT-21": 31.54, "CvT-W24": 277},
    **{"T2T-ViT-7": 4.3, "T2T-ViT-14": 21.5, "T2T-ViT-19": 39.2, "T2T-ViT-24": 64.1},
    **{"T2T-ViT_t-14": 21.47, "T2T-ViT_t-19": 39.08, "T2T-ViT_t-24": 64.0},
    **{"CeiT-T": 6.4, "CeiT-S": 24.2, "DeepViT-S": 27, "Perceiver": 44.9},
    **{"ResNet-34": 21.8, "ResNet-50": 25.6, "ResNet-101": 44.5},
    **{"SASA-ResNet-26": 10.3, "SASA-ResNet-38": 14.1, "SASA-ResNet-50": 18.0},
    **{"LR-Net-26": 14.7, "LR-Net-50": 23.3},
    **{"AA-ResNet-34": 20.7, "AA-ResNet-50": 25.8, "AA-ResNet-101": 45.4},
    **{"SAN10-pairwise": 10.5, "SAN15-pairwise": 14.1, "SAN19-pairwise": 17.6},
    **{"SAN10-patchwise": 11.8, "SAN15-patchwise": 16.2, "SAN19-patchwise": 20.5},
}
FIXED_SIZE_MODELS = ("Mixer-S/16", "gMLP-Ti/16")


def test_the_suite_covers_every_family_and_attention_type():
    descriptions = [Description.from_name(name) for name in FAMILIES]
    assert {x.family for x in descriptions} == registry._BUILT_IN_FAMILIES
    attention_types = {
        getattr(Description.from_name(x).spec, "attention", None)
        for x in registry.list_model_names()
    }
    assert {getattr(x.spec, "attention", None) for x in descriptions} == attention_types


@pytest.mark.parametrize(
    "name", mark_slow_except(["Swin-T", "Perceiver"], PUBLISHED_PARAMETER_COUNTS)
)
def test_parameter_counts_are_within_2_percent_of_the_published_ones(name):
    shapes = weights.get_abstract_model(Description.from_name(name))[1]
    count = sum(x.size for name, x in shapes.items() if not weights.is_statistic(name))
    assert count / 1e6 == pytest.approx(PUBLISHED_PARAMETER_COUNTS[name], rel=0.02)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_are_finite_and_bitwise_equal_after_save_and_load(name, tmp_path):
    model = create_small_family_model(name)
    vit_jax.convert(model, tmp_path / "model")
    loaded = vit_jax.load(tmp_path / "model")
    assert loaded.description == model.description
    (structure, arrays), (_, loaded_arrays) = (
        weights.split_model(model),
        weights.split_model(loaded),
    )
    # Optimization level 0 shortens compilation, which dominates the test's run time.
    compute_gradients = create_gradient_fn(structure, {"xla_backend_optimization_level": 0})
    expected = compute_gradients(arrays, create_random_pixels(model))
    actual = compute_gradients(loaded_arrays, create_random_pixels(model))
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(x).all()
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()
    assert any(np.any(x) for path, x in expected[0].items() if not path.startswith("head."))


def create_fine_tuning_fields(name, directory, **overrides):
    """Starts from fully random weights, so that no residual branch is initially zero."""
    if not (directory / "start").exists():
        vit_jax.convert(create_small_family_model(name), directory / "start")
    fields = {
        "dataset": "digits",
        "pretrained": directory / "start",
        "optimizer": "sgd",
        "batch": 16,
    }
    fields |= {"total_steps": 4, "warmup_steps": 0, "base_lr": 0.05, "checkpoint_every": 2}
    fields |= {"pp.test": "test[:16]", "dtype": "float32", "progress_every": 1, "report": False}
    return fields | overrides


def run_training(fields, workdir):
    (workdir.parent / "empty.py").write_text("def get_config():\n    return {}\n")
    return vit_jax.train(vit_jax.read_config(workdir.parent / "empty.py", fields), workdir)


def assert_updates_close(actual, expected, initial, tolerance):
    """Compares the update norms of all parameters, and separately of all running statistics."""
    actual, expected, initial = (
        get_numpy_weights(vit_jax.load(x)) for x in (actual, expected, initial)
    )
    for is_statistic in {weights.is_statistic(x) for x in initial}:
        names = [x for x in initial if weights.is_statistic(x) == is_statistic and "head" not in x]
        error, change = (
            np.linalg.norm(np.concatenate([(expected[x] - other[x]).ravel() for x in names]))
            for other in (actual, initial)
        )
        assert error < tolerance * change


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_family_trains_resumes_evaluates_shards_and_runs_in_bfloat16(name, tmp_path, launch):
    fields, initial, workdir = (
        create_fine_tuning_fields(name, tmp_path),
        tmp_path / "start",
        tmp_path / "run",
    )
    metrics = run_training(fields, workdir)
    before, after = (get_numpy_weights(vit_jax.load(x)) for x in (initial, workdir))
    assert all((before[x] != after[x]).all() for x in before if weights.is_statistic(x))
    scores = vit_jax.evaluate(vit_jax.load(workdir), "digits", split="test[:16]")
    assert scores["loss"] == pytest.approx(metrics["eval/loss"], abs=1e-5)

    shutil.copytree(workdir, tmp_path / "resumed", ignore=shutil.ignore_patterns("4"))
    run_training(fields, tmp_path / "resumed")
    assert_weights_bitwise_equal(vit_jax.load(tmp_path / "resumed"), vit_jax.load(workdir))

    fields["pp.test"] = None
    flags = format_config_flags(fields | {"fsdp": 2})
    sharded = tmp_path / "sharded"
    wait_for_success(
        launch("train", "--config", tmp_path / "empty.py", "--workdir", sharded, *flags, devices=2)
    )
    assert_updates_close(sharded, workdir, initial, 0.01)

    run_training(fields | {"dtype": "bfloat16"}, tmp_path / "bfloat16")
    np.testing.assert_allclose(
        read_train_losses(tmp_path / "bfloat16"), read_train_losses(workdir), rtol=0.02
    )


@pytest.mark.parametrize("name", mark_slow_except([], sorted({*FAMILIES} - {*FIXED_SIZE_MODELS})))
def test_family_loads_at_another_image_size(name, tmp_path):
    vit_jax.convert(create_small_family_model(name), tmp_path / "model")
    model = vit_jax.load(tmp_path / "model", image_size="32x48", dtype="bfloat16")
    assert np.isfinite(compute_model_logits(model, create_random_pixels(model))).all()


@pytest.mark.parametrize("name", FIXED_SIZE_MODELS)
def test_resizing_a_model_with_per_patch_weights_raises(name):
    with pytest.raises(UserError, match=r"weights for each of its patches.*16x16"):
        vit_jax.convert(create_small_family_model(name), "never-written", image_size=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mixer-S/16", "PVT-Tiny", "AxialResNet-S"])
def test_the_finetune_config_supports_the_family_without_overrides(name, tmp_path):
    vit_jax.convert(create_small_family_model(name, image_size=128), tmp_path / "start")
    fields = {"pretrained": tmp_path / "start", "dataset": "digits", "total_steps": 130}
    config = resolve_steps(parse_config(vit_jax.read_config("finetune", fields)), 1000, 10)
    task = create_task(config, vit_jax.load(tmp_path / "start").description)
    program = TrainProgram(config, task, sharding.make_mesh())
    assert len(program.phases) == (1 if name in FIXED_SIZE_MODELS else 2)
    phase = program.phases[0]
    create_train_step(task, phase.description, config, program.mesh).lower(
        program.abstract_state, program.get_abstract_batch(phase), get_hyperparameters(config, 0)
    )


@pytest.mark.parametrize("name", ["Swin-T", "PVT-Tiny", "CvT-13", "ResNet-18", "SAN10-pairwise"])
def test_feature_maps_returns_every_stage(name):
    description = Description.from_name(name, image_size=(64, 96), num_classes=0, **FAMILIES[name])
    structure, shapes = weights.get_abstract_model(description)
    pixels = jax.ShapeDtypeStruct((2, 64, 96, 3), np.float32)
    high_resolution, low_resolution = jax.eval_shape(
        lambda x, y: structure(x).feature_maps(y), shapes, pixels
    )
    assert high_resolution.shape[:3] == (
        2,
        2 * low_resolution.shape[1],
        3 * low_resolution.shape[1],
    )


@pytest.mark.slow
def test_scan_and_remat_preserve_statistics_and_frozen_norms_are_not_updated(tmp_path):
    fields, initial = (
        create_fine_tuning_fields("ResNet-18", tmp_path, frozen="trunk.norm"),
        tmp_path / "start",
    )
    run_training(fields, tmp_path / "unrolled")
    run_training(fields | {"scan": True, "remat": True}, tmp_path / "scanned")
    assert_updates_close(tmp_path / "scanned", tmp_path / "unrolled", initial, 1e-3)
    run_training(fields | {"accum_steps": 2}, tmp_path / "accumulated")
    before, after = (
        get_numpy_weights(vit_jax.load(x)) for x in (initial, tmp_path / "accumulated")
    )
    unchanged = {x for x in before if np.array_equal(before[x], after[x])}
    assert unchanged == {x for x in before if x.startswith("trunk.norm.")}


@pytest.mark.slow
def test_the_memory_planner_requires_explicit_micro_batching_for_batch_norm():
    description = create_small_family_model("ResNet-18", image_size=64).description
    config = resolve_steps(
        parse_config(create_tiny_config(batch=64, device_memory_gb=0.002)), 1000, 10
    )
    with pytest.raises(UserError, match="Set accum_steps, which leaves BatchNorm"):
        compile_step(TrainProgram(config, create_task(config, description), sharding.make_mesh()))


def test_layer_wise_learning_rates_increase_through_a_pyramid():
    depths = get_layer_depths(
        weights.get_abstract_model(Description.from_name("Swin-T", **FAMILIES["Swin-T"]))[1]
    )
    names = [
        "0.embedding.norm",
        "0.blocks.1.token_norm",
        "1.embedding.norm",
        "1.blocks.0.token_norm",
    ]
    assert [depths[f"stages.{name}.scale"] for name in names] == [4, 2, 1, 1]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Swin-T", {"depths": (2, 2)}, "widths needs a positive number for each of the 2 stages"),
        ("Swin-T", {"image_size": 200}, "32 does not divide image size 200.*192"),
        ("PVT-Tiny", {"reductions": (8, 4, 2, 7)}, "must end with 1"),
        ("Mixer-B/16", {"patch_dropout": 0.5}, "full patch grid"),
        ("gMLP-S/16", {"heads": 4}, "no heads"),
        ("CeiT-T", {"patch_size": 14}, "4 divides"),
        ("LR-Net-50", {"window": 4}, "odd"),
        ("SASA-ResNet-50", {"heads": 7}, "7 heads"),
        ("Swin-Tiny", {}, "Did you mean 'Swin-T'"),
    ],
)
def test_invalid_model_options_raise_user_errors(name, overrides, message):
    with pytest.raises(UserError, match=message):
        vit_jax.create(name, **overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_family_exports_to_onnx_or_else_to_stablehlo(name, tmp_path):
    model, to = create_small_family_model(name), "onnx"
    if name.startswith(("FNet", "SASA", "LR-", "SAN")):
        with pytest.raises(UserError, match="cannot write as ONNX"):
            vit_jax.convert(model, tmp_path / "model", to=to)
        to = "stablehlo"
    assert vit_jax.convert(model, tmp_path / "model", to=to)["difference"] < 1e-4


@pytest.mark.slow
def test_the_docs_example_adds_a_family(tmp_path, cli, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    code, commands = re.search(
        r"```python\n(# poolformer.*?)```\s+```bash\n(.*?)```", page, re.S
    ).groups()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    Path("poolformer.py").write_text(code)
    for command in commands.replace("\\\n", "").splitlines():
        output = cli(*command.split()[1:])
    assert float(re.search(r"([\d.]+)%", output)[1]) > 80
