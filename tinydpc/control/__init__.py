"""The controller's form, its designs, and the scenarios that train it."""
