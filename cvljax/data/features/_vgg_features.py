"""The signalling game's published files (Bouchacourt and Baroni, 2018).

Each split's folder holds an HDF5 file with one matrix, and a pickled NumPy array of concepts.
"""

import io
import pickletools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._limits import BINARY_BYTES, most_unpacked, require_within
from cvljax.data._reading import Reading
from cvljax.data.features._labelled import Labelled, pair

_NAMES = ("ours_images_single_sm0.h5", "ours_images_single_sm0.objects")


def read_vgg_features(reading: Reading) -> dict[str, Labelled]:
    """Empty if there are none."""
    sets, groups = {}, reading.by_split(file for file in reading.files if file.name in _NAMES)
    if "train" in groups:
        reading.skip(groups.pop(None, ()), "its folders name no split, and others name train")
    for named, own in groups.items():
        if missing := set(_NAMES) - {file.name for file in own}:
            raise InputError(f"{own[0]} has no {missing.pop()} beside it.")
        split = named or "train"
        source, names = (reading.only([f for f in own if f.name == n], n, split) for n in _NAMES)
        sets[split] = pair(_matrix(source), source, _concepts(names), names)
    return sets


def _matrix(file: File) -> NDArray[Any]:
    import h5py

    content = io.BytesIO(file.read())
    try:
        with h5py.File(content, "r") as hdf:
            # A link could lead to another file.
            hard = [n for n in hdf if isinstance(hdf.get(n, getlink=True), h5py.HardLink)]
            found = [hdf[name] for name in hard if isinstance(hdf[name], h5py.Dataset)]
            if len(found) == 1 and not (found[0].external or found[0].is_virtual):
                # A small file can declare a matrix of any size.
                most = min(BINARY_BYTES, most_unpacked(len(content.getbuffer())))
                require_within(found[0].nbytes, most, "bytes", f"The matrix in {file}")
                return np.asarray(found[0])
    except InputError:
        raise
    except Exception as error:  # h5py raises many types for a bad file.
        raise InputError(f"{file} is cut short or is not an HDF5 file: {error}.") from None
    raise InputError(f"{file} must hold exactly one matrix, stored in the file itself.")


def _concepts(file: File) -> NDArray[Any]:
    """The array's type and bytes, picked out of the opcodes: unpickling could run any code."""
    content = file.read()
    try:
        values = [
            v for _, v, _ in pickletools.genops(content) if isinstance(v, str | bytes | bytearray)
        ]
        code = next(v for v in values if isinstance(v, str) and re.fullmatch(r"[SUiu]\d+", v))
        # The bytes come last, save for the type's own fields under protocol 5.
        buffers = [v for v in values if isinstance(v, bytes | bytearray) and len(v) > 1]
        # Python 2, and Python 3 under protocol 2, store bytes as text.
        data = buffers[-1] if buffers else values[-1 if values[-1] != "latin1" else -2]
        raw = data.encode("latin-1") if isinstance(data, str) else bytes(data)
        return np.frombuffer(raw, (">" if ">" in values else "<") + code)
    except (ValueError, TypeError, StopIteration, MemoryError):
        raise InputError(
            f"{file} is cut short, or is not a pickled NumPy array of text or integers."
        ) from None
