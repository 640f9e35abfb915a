"""python -m tinydpc"""

import sys

from tinydpc.cli import main

sys.exit(main())
