"""Where the examples find real data."""

import os
from pathlib import Path

DATA = Path(os.environ.get("JAXSL_DATA", Path(__file__).parents[2] / "shared" / "data"))
