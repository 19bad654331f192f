import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxsl.runtime.compiling import forget_programs
from tests import server

# Nearly all of a run is compilation, so XLA spends no effort on fast code, unless XLA_FLAGS is set.
_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ <= (0, 10, 2):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK)

# Tracing makes millions of objects, and by default the collector takes a tenth of its time.
gc.set_threshold(50_000)

# An accidental broadcast between ranks is a fault, and users may run with this set.
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(
    params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)],
    ids=["float32", "float64"],
)
def dtype(request):
    """Run a test with x64 off, as users do, and again with it on."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(autouse=True)
def _patched_code_is_never_kept(request):
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("JAXSL_CACHE", "off")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory, worker_id):
    """A new folder for each run, which its workers share."""
    base = tmp_path_factory.getbasetemp()
    os.environ["JAXSL_CACHE"] = str((base if worker_id == "master" else base.parent) / "programs")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def serve():
    """Serialise an exported program, and call it in a process that cannot import jaxsl."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=server.forbid_jaxsl) as pool:
        yield lambda program, *X: pool.submit(server.call, program.serialize(), *X).result()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each one holds memory maps, and a whole run would pass Linux's limit of 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_text().count("\n") > 25_000:
        forget_programs()
        jax.clear_caches()
