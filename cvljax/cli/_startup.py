"""JAX's global settings. Only the command changes them, and before any array is made."""

import contextlib
import os
import re
import warnings

import jax

from cvljax._io.errors import InputError
from cvljax._io.storage import cache_folder


def make_devices(count: int | None) -> None:
    # If JAX has started already, the trainer reports any shortfall.
    if count is not None and count > 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def keep_compilations() -> None:
    """Use JAX's persistent cache, unless its own variables have chosen a place or said no."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # On a full disk JAX warns of each entry, which would bury the one message that matters.
        warnings.filterwarnings("ignore", "Error (writing|reading) persistent compilation cache")


def join_processes(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None and count is None and index is None:
        return
    if coordinator is None or count is None or index is None:
        raise InputError("--coordinator, --processes and --process-index go together.")
    if not (port := re.fullmatch(r".+:([0-9]{1,5})", coordinator)) or not 0 < int(port[1]) < 2**16:
        raise InputError(f"coordinator must be HOST:PORT, not {coordinator!r}.")
    if not 0 <= index < count:
        raise InputError(f"process-index must be at least 0 and below {count}, not {index}.")
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    # By default JAX would listen on every interface, and ask a cloud's servers where it runs.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
        cluster_detection_method="deactivate",
    )
