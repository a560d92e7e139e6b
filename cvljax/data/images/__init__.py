"""Pictures, with or without a class."""

from cvljax.data.images._classed import (
    Classed,
    Stored,
    describe_classes,
    one_spelling,
    store_pixels,
)
from cvljax.data.images._decoding import (
    Pixels,
    Source,
    as_pixels,
    decode,
    is_image,
    open_image,
    without_suffix,
)
from cvljax.data.images._digits import generate_digits
from cvljax.data.images._grids import Encoder, grid_boxes, read_images, to_patches
from cvljax.data.images._identity import FileIndex, ImageIndex, Matched, image_key
from cvljax.data.images._idx import Images
from cvljax.data.images._prepared import encode_image, image_feature
from cvljax.data.images._regions import Record, Regions, cached_regions, in_memory
from cvljax.data.images._sets import CLASSED, CONVERTERS, read_classed, read_grey, read_natural

__all__ = [
    "CLASSED",
    "CONVERTERS",
    "Classed",
    "Encoder",
    "FileIndex",
    "ImageIndex",
    "Images",
    "Matched",
    "Pixels",
    "Record",
    "Regions",
    "Source",
    "Stored",
    "as_pixels",
    "cached_regions",
    "decode",
    "describe_classes",
    "encode_image",
    "generate_digits",
    "grid_boxes",
    "image_feature",
    "image_key",
    "in_memory",
    "is_image",
    "one_spelling",
    "open_image",
    "read_classed",
    "read_grey",
    "read_images",
    "read_natural",
    "store_pixels",
    "to_patches",
    "without_suffix",
]
