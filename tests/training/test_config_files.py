import pytest

from vit_jax import UserError, read_config
from vit_jax.cli.train import parse_overrides
from vit_jax.training.config_files import get_first_stage, parse_config
from vit_jax.training.schedules import resolve_steps


@pytest.mark.parametrize(
    ("arguments", "rate", "steps", "train", "test"),
    [
        ("b16,cifar10", 0.01, 10_000, "train[:98%]", "test"),
        ("b32,cifar10", 0.03, 10_000, "train[:98%]", "test"),
        ("b16,cifar100", 0.03, 10_000, "train[:98%]", "test"),
        ("l16,imagenet2012", 0.03, 20_000, "train[:99%]", "validation"),
        ("h14,oxford_iiit_pet", 0.03, 500, "train[:90%]", "test"),
    ],
)
def test_the_papers_config_is_table_4(arguments, rate, steps, train, test):
    config = read_config(f"configs/vit.py:{arguments}")
    assert (config.base_lr, config.total_steps) == (rate, steps)
    assert (config.pp.train, config.pp.test, config.pp.crop) == (train, test, (384, 384))
    assert (config.optimizer, config.momentum, config.batch) == ("sgd", 0.9, 512)
    assert (config.decay_type, config.weight_decay, config.grad_norm_clip) == ("cosine", 0, 1)
    assert (config.pp.random_crop, config.pp.resize) == ("inception", "squash")


def test_overrides_are_parsed_from_command_line_strings():
    flags = "--config.total_steps=1e3 --config.weight_decay 0.1 --config.dataset=2024 "
    flags += "--noconfig.pp.flip --config.pp.upright=False --config.grad_norm_clip=none "
    flags += "--config.optimizer=AdamW --config.model.dropout=.1 --config.pp.crop=32x48"
    config = read_config("finetune", parse_overrides(flags.split()))
    assert (config.total_steps, config.weight_decay, config.dataset) == (1000, 0.1, "2024")
    assert (config.pp.flip, config.pp.upright, config.grad_norm_clip) == (False, False, None)
    assert (config.optimizer, config.model.dropout, config.pp.crop) == ("adamw", 0.1, (32, 48))


def test_fields_that_a_locked_config_derives_follow_an_override(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import ml_collections\n"
        "def get_config():\n"
        "    config = ml_collections.ConfigDict({'total_steps': 100})\n"
        "    config.warmup_steps = config.get_ref('total_steps') // 4\n"
        "    return config.lock()\n"
    )
    assert read_config(tmp_path / "mine.py", {"total_steps": "400", "seed": 1}).warmup_steps == 100


def test_epochs_on_the_command_line_replace_the_configs_steps():
    config = parse_config(read_config("vit:b16,cifar10", {"total_epochs": "2"}))
    assert resolve_steps(config, 5120, 10).total_steps == 20


def test_fine_tuning_scales_with_the_data():
    config = parse_config(read_config("finetune"))
    small, medium, large = (resolve_steps(config, n, 10).steps for n in (100, 10**4, 10**6))
    assert 20 <= small < medium < large == 10**6 // config.batch


@pytest.mark.parametrize(("repeats", "expected_steps"), [(1, 626), (3, 1667)])
def test_fine_tuning_covers_every_image(repeats, expected_steps):
    config = parse_config(read_config("finetune", {"pp.repeats": repeats}))
    assert resolve_steps(config, 10_001, 2).steps == expected_steps


@pytest.mark.parametrize(
    ("total_steps", "stored_steps", "expected_steps"),
    [(None, 500, 500), (None, None, 1000), (77, 500, 77)],
)
def test_a_stored_length_replaces_only_the_default_length(
    total_steps, stored_steps, expected_steps
):
    config = parse_config(read_config("finetune", {"total_steps": total_steps}))
    assert resolve_steps(config, 16_000, 2, {"total_steps": stored_steps}).steps == expected_steps


def test_the_first_stage_inherits_fields_that_it_does_not_override():
    stage = get_first_stage(
        parse_config(read_config("demo", {"seed": 3, "first_stage.total_steps": "5"}))
    )
    assert (stage.seed, stage.total_steps, stage.pp.crop, stage.pp.flip) == (3, 5, (8, 8), False)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("finetun", {}, "Did you mean 'finetune'"),
        ("vit", {}, "vit:MODEL,DATASET"),
        ("demo:b16", {}, "takes no arguments"),
        ("demo", {"base_rl": 1}, "Did you mean 'base_lr'"),
        ("demo", {"pp.corp": 1}, "Did you mean 'pp.crop'"),
        ("demo", {"batch.size": 1}, "no field 'batch.size'"),
        ("demo", {"model": "ViT-B/16"}, "group of fields"),
        ("demo", {"batch": "many"}, "batch must be an integer"),
        ("demo", {"batch": "0"}, "batch must be at least 1"),
        ("demo", {"batch": "100000000"}, "batch must be at most 1048576"),
        ("demo", {"pp.mean": "123.675,116.28,103.53"}, "pp.mean is for pixels from 0 to 1"),
        ("demo", {"pp.std": "58.4"}, "pp.std is for pixels from 0 to 1"),
        ("demo", {"pp.value_range": "4095"}, "LOW,HIGH"),
        ("demo", {"base_lr": "nan"}, "base_lr must be a number"),
        ("demo", {"pp.flip": "maybe"}, "true or false"),
        ("demo", {"decay_type": "cos"}, "cosine, linear"),
        (
            "demo",
            {"total_steps": 1, "total_epochs": 1},
            "total_steps cannot be combined with total_epochs",
        ),
    ],
)
def test_an_invalid_config_names_the_cause(name, overrides, message):
    with pytest.raises(UserError, match=message):
        read_config(name, overrides)


@pytest.mark.parametrize("value", ["patches, blocks.[0-5]", "('patches','blocks.[0-5]')"])
def test_lists_of_names_keep_their_brackets(value):
    assert read_config("finetune", {"frozen": value}).frozen == ("patches", "blocks.[0-5]")
