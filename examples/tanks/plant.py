"""Two tanks in cascade. A pump fills the upper one; some of its overflow lands in the lower."""

import numpy as np

RIM = 10.0  # levels are in the sensor's volts
WEIR = 0.25  # 1/s: how quickly water above the rim runs off


def plant(x, u, p):
    upper, lower = np.maximum(x[0], 0.0), np.maximum(x[1], 0.0)
    spill = WEIR * np.maximum(upper - RIM, 0.0)
    lost = WEIR * np.maximum(lower + p.offset - RIM, 0.0)
    return [
        p.pump * u[0] - p.drain_upper * np.sqrt(upper) - spill,
        p.transfer * np.sqrt(upper) - p.drain_lower * np.sqrt(lower) + p.caught * spill - lost,
    ]


def output(x, p):
    """The sensor has an offset, and reads no more than the rim."""
    return [np.minimum(x[1] + p.offset, RIM)]
