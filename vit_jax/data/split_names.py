"""Recognizes split names and their synonyms in file and directory names."""

import re
from pathlib import Path

from vit_jax.errors import UserError

# The synonyms are those that Hugging Face's datasets library recognizes, and FER-2013's.
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "publictest"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "privatetest", "t10k"), "test"),
}
GENERIC_WORDS = ("set", "data", "dataset", "images", "labels")
# The second alternative separates the words of trainset and testlabels.
_WORD_PATTERN = re.compile(
    rf"t10k|(?:{'|'.join(_SPLIT_NAMES)})(?=(?:{'|'.join(GENERIC_WORDS)})(?![a-z]))|[a-z]+"
)


def normalize_split_name(name: str) -> str | None:
    """Returns train, validation or test if `name` is a synonym of one, and otherwise None."""
    return _SPLIT_NAMES.get(name.lower())


def find_splits(name: str) -> set[str]:
    """Returns the splits that the words of `name` mention, as in seg_train or val-0001.tar."""
    return set(filter(None, map(normalize_split_name, _WORD_PATTERN.findall(name.lower()))))


def remove_split_words(name: str) -> tuple[str, ...]:
    """Returns the other words, which training_set and test_set have in common."""
    return tuple(
        word for word in _WORD_PATTERN.findall(name.lower()) if not normalize_split_name(word)
    )


def find_file_splits(file: Path) -> set[str]:
    """Returns the splits in the file's name, or else in a parent such as test/ or partial-test/."""
    is_split_directory = remove_split_words(file.parent.name) in ((), ("partial",))
    return find_splits(file.name) or (
        find_splits(file.parent.name) if is_split_directory else set()
    )


def get_file_split(file: Path) -> str:
    """Returns the split that a file's path names, or train if it names none."""
    if len(splits := find_file_splits(file)) > 1:
        raise UserError(
            f"The name of {file} mentions the splits {' and '.join(sorted(splits))}. "
            "Rename it, or add a 'split' column if it is a table."
        )
    return next(iter(splits), "train")
