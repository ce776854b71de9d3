"""No workdir path, edited log or failed write loses a run."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_random_model,
    create_tiny_config,
    read_train_losses,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vit_jax
from vit_jax import UserError
from vit_jax.workdir import list_checkpoint_steps, read_metrics

CONFIG = create_tiny_config(checkpoint_every=3)
PATH_FRAGMENTS = [
    "[2026]",
    "[",
    "]",
    "*",
    "?",
    "{a,b}",
    "\\",
    "'",
    '"',
    " ",
    "%20",
    "#",
    "$x",
    "é猫",
]
directory_names = st.lists(st.sampled_from(PATH_FRAGMENTS), min_size=1, max_size=4).map(
    lambda fragments: "a" + "".join(fragments)
)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    vit_jax.train(CONFIG, run := tmp_path_factory.mktemp("reference"))
    return run


@pytest.fixture
def stopped_run(reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/6")
    return run


def assert_round_trip(reference_run, parent_name, name, output_format):
    with tempfile.TemporaryDirectory() as root:
        run = Path(root, parent_name, name)
        vit_jax.train(CONFIG, run)
        shutil.rmtree(run / "checkpoints/6")
        vit_jax.train(CONFIG, run)
        assert read_train_losses(run) == read_train_losses(reference_run)
        assert not (run / "damaged").exists()
        output = run.with_name(f"{name}-out" + ".npz" * (output_format == "npz"))
        vit_jax.convert(vit_jax.load(run), output, to=output_format)
        for source in (run, output):
            assert_weights_bitwise_equal(vit_jax.load(source), vit_jax.load(reference_run))
        assert list(Path(root).iterdir()) == [run.parent]
        sidecars = [output.with_name(f"{output.name}.splits.json")] * (output_format == "npz")
        assert set(run.parent.iterdir()) == {run, output, *sidecars}


def test_a_path_with_brackets_and_a_backslash_trains_resumes_and_converts(reference_run):
    assert_round_trip(reference_run, "Project [2026]", "a\\b", "native")


@pytest.mark.slow
@settings(max_examples=20)
@given(directory_names, directory_names, st.sampled_from(["native", "npz", "hf", "timm"]))
@example("".join(PATH_FRAGMENTS), "run", "native")
@example("runs", "".join(PATH_FRAGMENTS), "native")
def test_any_path_trains_resumes_converts_and_reloads(reference_run, parent, name, output_format):
    assert_round_trip(reference_run, parent, name, output_format)


def test_a_save_that_orbax_did_not_finalize_fails_the_run(tmp_path, monkeypatch):
    from orbax.checkpoint._src.serialization import ocdbt_utils

    async def skip_merge(*_, **__):
        return None

    monkeypatch.setattr(ocdbt_utils, "merge_ocdbt_per_process_files", skip_merge)
    for checkpoint_every, step in ((3, 3), (None, 6)):
        with pytest.raises(UserError, match=f"did not finalize {step}/"):
            vit_jax.train(CONFIG | {"checkpoint_every": checkpoint_every}, tmp_path / str(step))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b" \n"),
        lambda text: b"\n".join(text.splitlines()[:3]),
        lambda text: text + bytes(64),
    ],
    ids=["crlf", "blank lines", "byte order mark", "no last line ending", "zero-filled block"],
)
def test_an_edited_log_loses_no_line(stopped_run, edit):
    before = [record for record, _ in read_metrics(stopped_run)]
    log = stopped_run / "metrics.jsonl"
    log.write_bytes(edit(log.read_bytes()))
    vit_jax.train(CONFIG, stopped_run)
    after = [record for record, _ in read_metrics(stopped_run)]
    assert after[:3] == before[:3]
    assert [x["train/loss"] for x in after] == [x["train/loss"] for x in before]


@pytest.mark.parametrize("line", [b'{"step": 2, oops}', b"text", b"{}", b"[1]", b"\xff"])
def test_a_malformed_log_line_is_named_and_the_log_is_kept(stopped_run, cli_error, line):
    log = stopped_run / "metrics.jsonl"
    lines = log.read_bytes().splitlines()
    log.write_bytes(content := b"\n".join([lines[0], line, *lines[2:], b""]))
    with pytest.raises(UserError, match=r"Line 2 of .*metrics\.jsonl"):
        vit_jax.train(CONFIG, stopped_run)
    assert "Line 2 of" in cli_error("report", stopped_run)
    assert log.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("run.json", key) for key in ("fingerprint", "test_split", "division")),
        *(("config.json", key) for key in ("weights", "total_steps")),
    ],
)
def test_a_missing_key_is_named(stopped_run, cli_error, name, key):
    content = json.loads((stopped_run / name).read_text())
    del content[key]
    (stopped_run / name).write_text(json.dumps(content))
    assert f"{name} is damaged: it has no key '{key}'" in cli_error("report", stopped_run)
    if name == "run.json":
        with pytest.raises(UserError, match=key):
            vit_jax.train(CONFIG, stopped_run)


def test_a_failed_write_keeps_the_previous_report(stopped_run, monkeypatch):
    (stopped_run / "report.html").write_text("previous")
    write_bytes = Path.write_bytes

    def write_to_full_disk(file, content):
        write_bytes(file, content[:3])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    with pytest.raises(OSError, match="No space left"):
        vit_jax.report(stopped_run)
    assert (stopped_run / "report.html").read_text() == "previous"
    assert not list(stopped_run.glob("*.partial"))


def test_a_run_resumes_after_its_relative_pretrained_is_deleted(stopped_run, monkeypatch):
    monkeypatch.chdir(stopped_run.parent)
    config = CONFIG | {"pretrained": "run"}
    expected = vit_jax.train(config, "tuned")["train/loss"]
    shutil.rmtree("run")
    shutil.rmtree("tuned/checkpoints/6")
    assert vit_jax.train(config, "tuned")["train/loss"] == expected
    with pytest.raises(UserError, match="pretrained"):
        vit_jax.train(config | {"pretrained": "other"}, "tuned")


def test_a_replaced_teacher_is_refused(tmp_path):
    def write_teacher(seed):
        shutil.rmtree(tmp_path / "teacher", ignore_errors=True)
        sizes = dict(depth=1, width=8, mlp_width=8, heads=1, image_size=8, num_classes=10)
        vit_jax.convert(create_random_model(seed=seed, **sizes), tmp_path / "teacher")

    config, run = CONFIG | {"distill": {"teacher": tmp_path / "teacher"}}, tmp_path / "run"
    write_teacher(seed=0)
    expected = vit_jax.train(config, run)["train/loss"]
    shutil.rmtree(run / "checkpoints/6")
    write_teacher(seed=1)
    with pytest.raises(UserError, match=r"distill\.teacher=.* has changed"):
        vit_jax.train(config, run)
    assert list_checkpoint_steps(run) == [3]
    write_teacher(seed=0)
    assert vit_jax.train(config, run)["train/loss"] == expected
