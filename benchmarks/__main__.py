"""`make bench`: python -m benchmarks FOLDER [kernels | training | stages]...

Writes FOLDER/results.json. Parts that are not named keep their earlier results.
"""

import json
import sys
from pathlib import Path

from benchmarks import kernels, stages, training
from tinydpc.files import write_atomically

PARTS = {"kernels": kernels.measure, "training": training.measure, "stages": stages.measure}

path = Path(sys.argv[1]) / "results.json"
path.parent.mkdir(parents=True, exist_ok=True)
results = json.loads(path.read_text()) if sys.argv[2:] and path.exists() else {}
for part in sys.argv[2:] or PARTS:
    print(f"Measuring {part}; keep the machine otherwise idle.", flush=True)
    measured = PARTS[part](path.parent)
    for key, value in measured.items():
        print(f"  {key:40} {json.dumps(value)}")
    results |= measured
    write_atomically(path, json.dumps(results, indent=1) + "\n")
