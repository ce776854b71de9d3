"""Host-side preprocessing and augmentation."""
