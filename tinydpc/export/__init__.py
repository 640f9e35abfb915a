"""From the float controller to integers and C."""
