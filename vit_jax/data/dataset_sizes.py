"""Published sizes of the paper's datasets, for dry runs without the data."""

from vit_jax.data.dataset import Dataset, Split

# Training image count and class count.
_SIZES = {
    "imagenet2012": (1_281_167, 1000),
    "cifar10": (50_000, 10),
    "cifar100": (50_000, 100),
    "oxford_iiit_pet": (3680, 37),
    "oxford_flowers102": (1020, 102),
    "fashion_mnist": (60_000, 10),
    "imagenet21k": (14_197_122, 21_843),
    "jft": (303_000_000, 18_000),
}
PLACEHOLDER_DATASETS = (
    "imagenet21k",
    "jft",
)  # Not in TFDS. Their names are valid only in dry runs.


def get_published_size(name: str | None, split: str) -> tuple[int, int]:
    """Returns the image count of `split` and the class count. An unknown `name` means ImageNet."""
    image_count, class_count = _SIZES.get(name or "", _SIZES["imagenet2012"])
    placeholder = Dataset(
        str(name), (), {"train": Split(image_count, lambda _: {"image": "", "label": 0})}, ""
    )
    is_train = split.partition("[")[0] == "train"
    return len(placeholder.select(split)) if is_train else image_count, class_count
