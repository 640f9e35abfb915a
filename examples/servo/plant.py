"""A DC motor that turns an inertia disc against a load."""


def plant(x, u, p):
    _, speed, current = x  # rad, rad/s, A
    return [
        speed,
        (p.kt * current - p.drag * speed - p.load) / p.inertia,
        (u[0] - p.resistance * current - p.kt * speed) / p.inductance,
    ]
