def plant(x, u, p):
    return [(p.gain * u[0] - x[0]) / p.lag]
