"""Pictures, with or without a class."""

from cvljax.data.images._decoding import Pixels, Source, decode, is_image, without_suffix
from cvljax.data.images._grids import Encoder, read_images, to_patches
from cvljax.data.images._identity import FileIndex, ImageIndex, Matched, image_key
from cvljax.data.images._prepared import encode_image, image_feature
from cvljax.data.images._regions import Record, Regions, cached_regions

__all__ = [
    "Encoder",
    "FileIndex",
    "ImageIndex",
    "Matched",
    "Pixels",
    "Record",
    "Regions",
    "Source",
    "cached_regions",
    "decode",
    "encode_image",
    "image_feature",
    "image_key",
    "is_image",
    "read_images",
    "to_patches",
    "without_suffix",
]
