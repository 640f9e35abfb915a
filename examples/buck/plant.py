"""A synchronous buck converter, averaged over its switching period."""


def plant(x, u, p):
    current, voltage = x
    return [
        (u[0] * p.supply - p.resistance * current - voltage) / p.inductance,
        (current - p.conductance * voltage) / p.capacitance,
    ]
