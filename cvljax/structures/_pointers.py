"""Following all the paths of a graph in which each node has one successor."""

from jax import Array

from cvljax._core.loops import gather, indices


def follow(successor: Array) -> tuple[Array, Array]:
    """A node of the cycle that each node's path ends in, and which nodes it passes after its start.

    Each round doubles the steps taken.
    """
    passes = successor[:, None] == indices(len(successor))[None]
    for _ in range((len(successor) - 1).bit_length()):
        passes |= gather(passes, successor)
        successor = gather(successor, successor)
    return successor, passes
