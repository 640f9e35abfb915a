"""All that knows the Arduino Due and the AeroShield."""
