"""A vision model's own scaling, cropping and normalisation of images."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cvljax._io.errors import InputError
from cvljax.nn._pretrained.block import Config, require_among

_USUAL: dict[str, Config] = {
    "dinov2": {
        "size": {"shortest_edge": 256},
        "do_center_crop": True,
        "crop_size": {"height": 224, "width": 224},
        "image_mean": (0.485, 0.456, 0.406),
        "image_std": (0.229, 0.224, 0.225),
    },
    "siglip": {"do_center_crop": False, "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    size: int | tuple[int, int]
    """The shorter side, or the height and width."""
    crop: tuple[int, int] | None
    resample: int
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def fit(self, image: Image.Image | NDArray[np.uint8]) -> NDArray[np.uint8]:
        if not isinstance(image, Image.Image):
            if (image := np.asarray(image)).dtype != np.uint8:
                raise ValueError(f"images must be Pillow images or uint8, not {image.dtype}.")
            image = Image.fromarray(image)
        if isinstance(self.size, int):
            width, height = (self.size * side // min(image.size) for side in image.size)
        else:
            height, width = self.size
        image = image.convert("RGB").resize((width, height), self.resample)
        rows, columns = self.crop or (height, width)
        top, left = (height - rows) // 2, (width - columns) // 2
        return np.asarray(image.crop((left, top, left + columns, top + rows)))


def _sides(name: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, dict) or set(size) != {"height", "width"}:
        raise InputError(f"{name} = {size!r} is not supported; it must have a height and a width.")
    return size["height"], size["width"]


def read_preprocessing(family: str, side: int, given: Config) -> Preprocessing:
    """From preprocessor_config.json, with the family's usual values for what it leaves out."""
    usual = {"size": {"height": side, "width": side}, "resample": 3, "rescale_factor": 1 / 255}
    config = {**usual, **_USUAL[family], **{k: x for k, x in given.items() if x is not None}}
    for name in ("do_resize", "do_rescale", "do_normalize"):
        require_among(name, config.get(name, True), [True])
    require_among("resample", config["resample"], range(6))
    for name in ("image_mean", "image_std"):
        if np.shape(config[name]) != (3,):
            raise InputError(f"{name} must have three numbers, not {config[name]!r}.")
    size = config["size"]
    by_shorter = isinstance(size, dict) and set(size) == {"shortest_edge"}
    return Preprocessing(
        size["shortest_edge"] if by_shorter else _sides("size", size),
        _sides("crop_size", config.get("crop_size")) if config["do_center_crop"] else None,
        config["resample"],
        config["rescale_factor"],
        tuple(config["image_mean"]),
        tuple(config["image_std"]),
    )
