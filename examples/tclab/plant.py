"""The Temperature Control Lab: two heaters side by side, each with a sensor that lags it."""


def plant(x, u, p):
    heater1, heater2, sensor1, sensor2 = x  # degrees Celsius
    exchange = p.coupling * (heater1 - heater2)
    return [
        p.power1 * u[0] - p.cooling1 * (heater1 - p.ambient) - exchange,
        p.power2 * u[1] - p.cooling2 * (heater2 - p.ambient) + exchange,
        (heater1 - sensor1) / p.lag,
        (heater2 - sensor2) / p.lag,
    ]
