"""Google's .npz layouts, made here by rearranging the golden files."""

import dataclasses
import io
import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
from builders import GOLDEN, assert_same_bits, logits_of, noise, small_model

import vit_jax

POSITIONS = "Transformer/posembed_input/pos_embedding"


def golden(name="vit"):
    return dict(np.load(GOLDEN / f"{name}.npz"))


def load(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return vit_jax.load(tmp_path / "a.npz")


def linen(arrays):
    def rename(name):
        name = name.replace("Attention_1", "Attention_0").replace("MlpBlock_3", "MlpBlock_0")
        return name.replace("LayerNorm_2", "LayerNorm_1")

    return {rename(name): x.squeeze() if "gn" in name else x for name, x in arrays.items()}


def big_vision(arrays):
    """It adds the class token after the positions, so the token holds its own row."""
    arrays = linen(arrays)
    table = arrays.pop(POSITIONS)
    return arrays | {"cls": arrays["cls"] + table[:, :1], "pos_embedding": table[:, 1:]}


def scanned(arrays):
    stacked = {name: x for name, x in arrays.items() if "encoderblock" not in name}
    for name in (name for name in arrays if "encoderblock_0" in name):
        blocks = [arrays[name.replace("block_0", f"block_{index}")] for index in range(12)]
        stacked[name.replace("encoderblock_0", "encoderblock")] = np.stack(blocks)
    return stacked


def prefixed(prefix, arrays):
    return {prefix + name: x for name, x in arrays.items()} | {"opt/state/step": np.int32(5)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("vit", linen),
        ("hybrid", linen),
        ("vit", lambda x: prefixed("opt/target/", x)),
        ("vit", big_vision),
        ("vit", lambda x: prefixed("params/img/", scanned(big_vision(x)))),
    ],
)
def test_every_layout_gives_the_authors_logits(tmp_path, name, layout):
    model, expected = load(tmp_path, layout(golden(name))), np.load(GOLDEN / f"{name}.expected.npz")
    logits = logits_of(model, vit_jax.preprocess(model, expected["images"]))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


def test_bfloat16_files_are_read(tmp_path):
    rounded = {name: x.astype(ml_dtypes.bfloat16) for name, x in golden("vit_gap").items()}
    widened = load(tmp_path, {name: x.astype(np.float32) for name, x in rounded.items()})
    assert_same_bits(load(tmp_path, rounded), widened)


def test_big_vision_files_with_no_table_have_sincos_positions(tmp_path):
    arrays = prefixed("params/", linen(golden("vit_gap")))
    del arrays[f"params/{POSITIONS}"]
    model = load(tmp_path, arrays)
    table = model.position_table()
    row, column, omega = 2, 5, 10_000 ** -(np.arange(4) / 3)
    expected = [wave(place * omega) for place in (column, row) for wave in (np.sin, np.cos)]
    np.testing.assert_allclose(table[28 * row + column], np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize("name", ["vit", "vit_gap", "hybrid"])
def test_we_write_the_published_names_and_bits(tmp_path, name):
    vit_jax.convert(GOLDEN / f"{name}.npz", tmp_path / "copy.npz")
    copy = np.load(tmp_path / "copy.npz")
    assert {k: x.tobytes() for k, x in copy.items()} == {
        k: x.tobytes() for k, x in golden(name).items()
    }


def test_bit_is_worked_out_from_either_layout(tmp_path):
    model = small_model("bit", image_size=224)
    vit_jax.convert(model, tmp_path / "ours.npz")
    public = dict(np.load(tmp_path / "ours.npz"))
    pixels = noise(model)
    np.testing.assert_array_equal(
        logits_of(load(tmp_path, public), pixels), logits_of(model, pixels)
    )

    def in_big_vision(name):
        name = name.removeprefix("resnet/").replace("gamma", "scale").replace("beta", "bias")
        name = re.sub(r"^group_norm", "norm-pre-head", name).replace("head/conv2d", "head")
        name = name.replace("a/proj/standardized_conv2d", "conv_proj")
        for number, letter in enumerate("abc", start=1):
            name = name.replace(f"{letter}/standardized_conv2d", f"conv{number}")
            name = name.replace(f"{letter}/group_norm", f"gn{number}")
        return name.replace("standardized_conv2d", "conv_root")

    arrays = {
        in_big_vision(k): x[None, None, None] if "norm" in k else x for k, x in public.items()
    }
    other = load(tmp_path, arrays | {"head/kernel": arrays["head/kernel"][0, 0]})
    assert_same_bits(other, model)
    assert (other.spec.preactivation, other.spec.pool_padding) == (True, "ignored")


def test_many_class_names_travel_unseen_by_numpy(tmp_path):
    model = small_model("mean", num_classes=3)
    names = tuple(letter * 50_000 for letter in "abc")
    model.description = dataclasses.replace(model.description, class_names=names)
    vit_jax.convert(model, tmp_path / "a.npz")
    assert vit_jax.load(tmp_path / "a.npz").description.class_names == names
    assert all(x.dtype == np.float32 for x in np.load(tmp_path / "a.npz").values())


def saved(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def without(name):
    return saved({key: x for key, x in golden().items() if key != name})


def with_a_false_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, archive.open("cls.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    return file.getvalue()


def with_a_flipped_bit():
    content = bytearray(saved(golden()))
    content[5000] ^= 1
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: saved(golden())[:50_000], "cut short"),
        (with_a_flipped_bit, "CRC"),
        (lambda: pickle.dumps(print), "pickle"),
        (lambda: saved(golden() | {"cls": np.array([print])}), "cls is a pickle"),
        (lambda: without("Transformer/encoderblock_3/LayerNorm_2/bias"), "_3/LayerNorm_2/bias"),
        (lambda: without(POSITIONS), f"lack {POSITIONS}"),
        (lambda: without("cls"), "no cls token"),
        (lambda: without("pre_logits/kernel"), "lack pre_logits/kernel"),
        (lambda: without("head/kernel"), "lack head/kernel"),
        (lambda: without("embedding/kernel"), "no embedding/kernel"),
        (lambda: saved(golden() | {"spare": np.ones(2)}), "no place for the weights spare"),
        (lambda: saved(golden() | {"embedding/bias": np.ones(3)}), "embedding/bias has shape (3,)"),
        (lambda: saved(golden() | {"MAPHead_0/probe": np.ones(3)}), "MAPHead"),
        (lambda: saved({"x_train": np.ones(3)}), "not a ViT, hybrid, BiT or Mixer"),
        (with_a_false_header, "claims the shape"),
    ],
)
def test_a_bad_file_is_one_line_and_leaves_nothing(tmp_path, refusal, content, message):
    (tmp_path / "a.npz").write_bytes(content())
    assert message in refusal("convert", tmp_path / "a.npz", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
