"""Images: decoding, preprocessing and augmentation."""
