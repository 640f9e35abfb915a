"""Hand-written reverse-mode differentiation, and the network and optimiser that use it."""
