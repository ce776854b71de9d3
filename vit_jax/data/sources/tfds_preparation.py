"""Downloads and prepares a TFDS dataset. `tfds.py` runs this in a subprocess."""

import contextlib
import sys

import tensorflow_datasets as tfds


def prepare_dataset(name: str, data_dir: str, manual_dir: str) -> None:
    builder = tfds.builder(name, data_dir=data_dir, try_gcs=False, file_format="array_record")
    config = tfds.download.DownloadConfig(manual_dir=manual_dir or None, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            prepare_dataset(*sys.argv[1:])
    except Exception as error:  # The parent reports it, as one line.
        print(" ".join(str(error).split())[:600].replace("manual_dir", "tfds_manual_dir"))
        sys.exit(1)
