# Tells mypy what __init__.py arranges at run time: the six stages are part of the package.
from pathlib import Path

import codegen as codegen  # noqa: TID253
import device as device  # noqa: TID253
import dpc as dpc  # noqa: TID253
import models as models  # noqa: TID253
import run_experiment as run_experiment  # noqa: TID253
import sysid as sysid  # noqa: TID253

ROOT: Path
