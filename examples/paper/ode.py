"""The paper's first-principles model, equation (5)."""

import numpy as np


def plant(x, u, p):
    angle, rate = x
    thrust = p.K / (p.m * p.l) * u[0] ** 2
    return [rate, thrust - p.g / p.l * np.sin(angle) - p.c / (p.m * p.l**2) * rate]
