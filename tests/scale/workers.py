"""Starting the scripts beside this one, which need a JAX of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Nearly all of their time is compilation.
_FLAGS = "--xla_backend_optimization_level=0"


def start(module, *arguments, flags="", **options):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')} {flags}",
    }
    command = [sys.executable, "-m", f"tests.scale.{module}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options)
