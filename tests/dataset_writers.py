"""Writes {split: (images, labels)} in each format that `open_dataset` reads."""

import csv
import gzip
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import vit_jax
from vit_jax.data.sources.registry import open_dataset


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def read_contents(dataset, split):
    """Returns a split's (pixels, label) pairs, sorted."""
    examples = open_dataset(str(dataset)).select(split)
    return sorted((vit_jax.read_image(x["image"]).tobytes(), x["label"]) for x in examples)


def get_expected_contents(images, labels):
    return sorted(
        (image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True)
    )


def write_directories(root, splits):
    for split, (images, labels) in splits.items():
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            (root / split / f"{label}/{index}.png").write_bytes(encode_png(image))
    return root


def write_csv(root, splits):
    files = sorted(write_directories(root / "images", splits).rglob("*.png"))
    with (root / "labels.csv").open("w", newline="") as file:
        rows = [(x.relative_to(root), x.parent.name, x.parts[-3]) for x in files]
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return root / "labels.csv"


def write_tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


def write_tars(root, splits):
    for split, (images, labels) in splits.items():
        for shard in range(2):
            members = {}
            for index in range(shard, len(images), 2):
                members |= {
                    f"{index}.cls": b"%d" % labels[index],
                    f"{index}.png": encode_png(images[index]),
                }
            write_tar(root / f"data-{split}-{shard:03}.tar", members)
    return root


def write_parquet(root, splits):
    (root / "data").mkdir()
    for split, (images, labels) in splits.items():
        table = pa.table(
            {"img": [{"bytes": encode_png(x), "path": None} for x in images], "label": labels}
        )
        pq.write_table(table, root / f"data/{split}-00000-of-00001.parquet", row_group_size=7)
    return root


def write_npz(root, splits):
    arrays = {
        f"{x}_{split}": y for split in splits for x, y in zip("xy", splits[split], strict=True)
    }
    np.savez_compressed(root / "data.npz", **arrays)
    return root / "data.npz"


def write_idx(root, splits):
    for split, arrays in splits.items():
        for role, array in zip(("images", "labels"), arrays, strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            name = f"{split.replace('test', 't10k')}-{role}-idx{array.ndim}-ubyte.gz"
            (root / name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), 1))
    return root


def write_packed(root, splits):
    vit_jax.pack(write_npz(root, splits), root / "packed")
    return root / "packed"
