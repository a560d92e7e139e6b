"""A convolution whose input's gradient stays fast inside a branch or a loop.

There XLA's CPU backend has a quick kernel only for the forward layout, and takes ten to fifty times
as long for the transposed one that JAX's own gradient uses. The ascent on u runs in a branch.
"""

import functools
from typing import Any

import jax
from jax import Array, lax


def keeping_size(x: Array, kernel: Array, *args: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated` for channels last, a stride of one and symmetric padding."""

    def plain(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, *args, **options)

    def backward(given: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
        x, kernel = given
        (of_kernel,) = jax.linear_transpose(functools.partial(plain, x), kernel)(slope)
        return plain(slope, kernel[::-1, ::-1].swapaxes(2, 3)), of_kernel

    convolve = jax.custom_vjp(plain)
    convolve.defvjp(lambda x, kernel: (plain(x, kernel), (x, kernel)), backward)
    return convolve(x, kernel)
