"""Set-up that the tests and the doctests share."""

import functools
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import jax
import pytest

# The tests of several devices use virtual CPUs, whichever platform is the default.
jax.config.update("jax_num_cpu_devices", 4)
if (platforms := jax.config.jax_platforms) and "cpu" not in platforms.split(","):
    os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
# A GPU would multiply with fewer digits, add in any order, and give one worker all its memory.
jax.config.update("jax_default_matmul_precision", "highest")
XLA_FLAGS = os.environ.get("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
# Each worker has one core, on which OpenBLAS's threads would wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CORE = re.compile(
    r"tests/((simplex|structures|solvers|factors|latent|counterfactual|testing)/"
    r"|test_(core_rules|export|sharding))"
)
# The part of the core whose rounding or speed rests on the machine code. The rest composes it.
KERNELS = re.compile(
    r"tests/((simplex|structures|solvers)/|latent/test_expectation|test_core_rules)"
)


def in_core(item):
    return bool(CORE.match(item.nodeid))


def settings(item):
    """How a CPU would optimise an accelerator's code matters to nobody, and takes long."""
    foreign = any(map(item.get_closest_marker, ("in_step", "untuned")))
    tuned = jax.default_backend() != "cpu" or (bool(KERNELS.match(item.nodeid)) and not foreign)
    return in_core(item), in_core(item) and tuned


def pytest_configure(config):
    """Many tests compile the same step, so the workers share a cache that ends with the run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    use_settings(strict=False, optimised=False)


def pytest_itemcollected(item):
    if in_core(item):
        item.add_marker("core")
    if hasattr(item, "callspec") and item.callspec.params.get("style") == "accelerator":
        item.add_marker("in_step")


def pytest_collection_modifyitems(items):
    """Tests with the same settings run together, since each change empties JAX's caches."""
    items.sort(key=settings)


def use_settings(strict, optimised):
    """The core allows no implicit rank promotion, and its kernels are compiled as for users.

    The other tests spend their time compiling, not running, so they and the processes that they
    start skip LLVM's optimisations and use XLA's older emitters, which compile in half the time.
    """
    jax.config.update("jax_numpy_rank_promotion", "raise" if strict else "allow")
    flags = XLA_FLAGS
    # Later versions have dropped the older emitters, and XLA aborts on a flag that it lacks.
    if jax.__version_info__ < (0, 11):
        flags += f" --xla_flags_reset=true --xla_cpu_use_fusion_emitters={str(optimised).lower()}"
        # The workers keep every core busy, so compiling a program in parts only adds work.
        flags += " --xla_cpu_parallel_codegen_split_count=1"
    wanted = {"XLA_FLAGS": flags, "JAX_DISABLE_MOST_OPTIMIZATIONS": str(not optimised)}
    if not wanted.items() <= os.environ.items():
        os.environ.update(wanted)
        jax.config.update("jax_disable_most_optimizations", not optimised)
        # The cache on disk tells optimised programs from the others, but those in memory do not.
        jax.clear_caches()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    use_settings(*settings(item))
    if item.get_closest_marker("four_devices") and jax.device_count() < 4:
        pytest.skip("the trainer uses the default platform, which has fewer than four devices")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CVLJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Finds reference answers and public data, which are not part of the repository."""
    root = Path(os.environ.get("CVLJAX_SHARED", Path(__file__).parent.parent / "shared"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not in {root}; CVLJAX_SHARED names another folder")
        return root / name

    return find


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder in which the built wheel has been installed, without its dependencies."""
    if not (Path(__file__).parent / "cvljax").exists():
        # `make test-versions` has installed it, and copied the tests away from the source.
        return Path(sysconfig.get_path("purelib"))
    pytest.importorskip("hatchling")
    wheels, site = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    run = functools.partial(subprocess.run, cwd=Path(__file__).parent, check=True)
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheels])
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", site]
    run([sys.executable, "-m", "pip", *install, *wheels.glob("*.whl")])
    return site


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.wide)])
def style(request, monkeypatch):
    """Runs a test with the algorithms that a CPU gets, and with those of an accelerator."""
    if (request.param == "cpu") == (jax.default_backend() == "cpu"):
        yield
        return
    if request.param == "accelerator":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, default, **_: default(*a))
    # The default device is part of the key of JAX's caches, so no trace crosses between styles.
    with jax.default_device(jax.devices("cpu")[1]):
        yield


@pytest.fixture
def compilations_by_step(monkeypatch):
    """After each training step, how many programs have been compiled so far."""
    from cvljax.train._steps import Stepper

    events, counts, update = [], [], Stepper.update

    def counted(*arguments):
        result = update(*arguments)
        counts.append(events.count("/jax/core/compile/backend_compile_duration"))
        assert counts[-1], "JAX no longer reports its compilations under this name"
        return result

    def listen(event, seconds, **details):
        events.append(event)

    monkeypatch.setattr(Stepper, "update", counted)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield counts
    # Older versions have no public way to remove one.
    getattr(jax.monitoring, "unregister_event_duration_listener", id)(listen)
