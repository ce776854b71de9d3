"""Reads datasets written by each format's own library, and compares pixels with other decoders."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import dataset_writers
import numpy as np
import pytest
from builders import create_tiny_config, wait_for_success
from dataset_writers import encode_png, get_expected_contents, read_contents
from PIL import Image
from sklearn.datasets import load_sample_image

import vit_jax
from vit_jax.data.transforms.randaugment import OPERATIONS, OperationParameters

pytestmark = pytest.mark.peers
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")

WRITE_TFRECORDS_SCRIPT = """
import sys, numpy as np, tensorflow_datasets as tfds
arrays = dict(np.load(sys.argv[1]))
class Cifar12k(tfds.core.GeneratorBasedBuilder):
    VERSION = "1.0.0"
    def _info(self):
        label = tfds.features.ClassLabel(num_classes=10)
        features = {"image": tfds.features.Image(), "label": label}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))
    def _split_generators(self, _):
        return {split: self._generate_examples(split) for split in ("train", "test")}
    def _generate_examples(self, split):
        pairs = zip(arrays["x_" + split], arrays["y_" + split])
        return enumerate({"image": x, "label": y} for x, y in pairs)
config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
Cifar12k(data_dir=sys.argv[2], file_format="tfrecord").download_and_prepare(download_config=config)
"""


def write_tfrecords(root, splits):
    (script := root / "write.py").write_text(WRITE_TFRECORDS_SCRIPT)
    subprocess.run(
        [sys.executable, script, dataset_writers.write_npz(root, splits), root], check=True
    )
    [info] = root.rglob("dataset_info.json")
    return info.parent


def write_webdataset(root, splits):
    import webdataset

    for split, (images, labels) in splits.items():
        with webdataset.ShardWriter(f"{root}/{split}-%04d.tar", maxcount=3000) as writer:
            for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                writer.write(
                    {"__key__": f"{index:06}", "png": encode_png(image), "cls": int(label)}
                )
    return root


def write_huggingface(root, splits):
    import datasets

    label = datasets.ClassLabel(names=[f"class {index}" for index in range(10)])
    features = datasets.Features({"image": datasets.Image(), "label": label})
    for split, (images, labels) in splits.items():
        columns = {
            "image": [{"bytes": encode_png(x), "path": None} for x in images],
            "label": labels,
        }
        datasets.Dataset.from_dict(columns, features).to_parquet(root / f"{split}.parquet")
    return root


@pytest.fixture(scope="module")
def cifar(real_data):
    def read_split(split):
        files = sorted((real_data("cifar10-12k") / split).glob("*/*.png"))
        labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
        return np.stack([Image.open(file) for file in files]), labels

    return {split: read_split(split) for split in ("train", "test")}


@pytest.mark.parametrize(
    "write",
    [
        write_tfrecords,
        write_webdataset,
        write_huggingface,
        dataset_writers.write_csv,
        dataset_writers.write_npz,
        dataset_writers.write_idx,
        dataset_writers.write_packed,
    ],
)
def test_cifar_round_trips_and_trains_in_each_format(cifar, tmp_path, write):
    source = write(tmp_path, cifar)
    for split, arrays in cifar.items():
        assert read_contents(source, split) == get_expected_contents(*arrays)
    workers = 5 if write is write_tfrecords else None
    config = create_tiny_config(
        dataset=source, total_steps=150, batch=64, workers=workers, **{"pp.crop": 32}
    )
    assert vit_jax.train(config, tmp_path / "run")["eval/top1"] > 0.15
    if write is write_huggingface:
        assert vit_jax.load(tmp_path / "run").description.class_names[9] == "class 9"


@pytest.mark.skipif(
    not FASHION_MNIST_DIRECTORY.exists(), reason="needs Debian's dataset-fashion-mnist"
)
def test_tfds_prepares_fashion_mnist_by_name_in_a_subprocess(tmp_path, monkeypatch, launch):
    class Proxy(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(FASHION_MNIST_DIRECTORY / path.rpartition("/")[2])

    # Debian recompressed the files, so the checksums that TFDS expects must be overridden.
    checksums = {
        x.name: (x.stat().st_size, hashlib.sha256(x.read_bytes()).hexdigest())
        for x in FASHION_MNIST_DIRECTORY.iterdir()
    }
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'vit_jax.data.sources.tfds_preparation' in sys.orig_argv:\n"
        "    import tensorflow_datasets as tfds\n"
        "    for info in tfds.builder_cls('fashion_mnist').url_infos.values():\n"
        f"        if found := {checksums}.get(info.filename):\n"
        "            info.size, info.checksum = found\n"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        wait_for_success(
            launch("pack", "fashion_mnist", tmp_path / "out", "--tfds-data-dir", tmp_path / "tfds")
        )
        server.shutdown()
    assert read_contents(tmp_path / "out", "test") == read_contents(FASHION_MNIST_DIRECTORY, "test")


def test_decoded_pixels_match_opencv(real_data):
    import cv2

    for file in (x for x in real_data("image-formats").rglob("*") if x.suffix):
        actual = vit_jax.read_image(file)
        # IMREAD_UNCHANGED keeps alpha and 16-bit depth, but ignores EXIF orientation and decodes
        # a palette TIFF as grayscale.
        read_as_color = file.suffix == ".jpg" or file.name == "multipage.tiff"
        expected = cv2.imread(
            str(file), cv2.IMREAD_COLOR if read_as_color else cv2.IMREAD_UNCHANGED
        )
        expected = np.atleast_3d(expected / np.iinfo(expected.dtype).max)
        if expected.shape[-1] == 4:
            expected = expected[..., :3] * expected[..., 3:] + 1 - expected[..., 3:]
        assert abs(actual - 255 * expected[..., ::-1]).max() <= 2, file.name


def test_deit_randaugment_operations_match_timm(monkeypatch):
    from timm.data import auto_augment

    image, fill_color = Image.fromarray(load_sample_image("flower.jpg")), (124, 116, 104)
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value)
    settings = {"img_mean": fill_color, "interpolation": Image.Resampling.BICUBIC}
    timm_operations = auto_augment.rand_augment_transform("rand-m9-inc1-p1", settings).ops
    assert len(timm_operations) == len(OPERATIONS["deit"])
    for operation in timm_operations:
        transform = OPERATIONS["deit"][
            operation.name.removesuffix("Increasing").removesuffix("Rel")
        ]
        actual = transform(
            image, OperationParameters(0.9, 1, (0, 0), fill_color, Image.Resampling.BICUBIC)
        )
        assert abs(np.asarray(actual, int) - np.asarray(operation(image))).max() <= 1, (
            operation.name
        )
