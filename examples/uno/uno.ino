// A controller with one output and one input on an Arduino Uno.
// Export it for the board "uno", and copy dpc.h and dpc.c next to this file.
// Change readScaled() and drive() to suit your sensor and actuator.
#include "dpc.h"

static_assert(DPC_NY == 1 && DPC_NU == 1, "this sketch has one sensor and one actuator");

const int SENSOR_PIN = A0, SETPOINT_PIN = A1, DRIVE_PIN = 9;

dpc_state controller;
unsigned long lastSample;

// 0 to 5 V stands for the whole range of y.
float readScaled(int pin) {
  return DPC_Y0_LOW + (DPC_Y0_HIGH - DPC_Y0_LOW) * analogRead(pin) / 1023;
}

void drive(float u) {
  analogWrite(DRIVE_PIN, (int)(255 * (u - DPC_U0_LOW) / (DPC_U0_HIGH - DPC_U0_LOW) + 0.5f));
}

void setup() {
  pinMode(LED_BUILTIN, OUTPUT);
  dpc_reset(&controller);
  lastSample = micros();
}

void loop() {
  if (micros() - lastSample < DPC_PERIOD_US) return;
  lastSample += DPC_PERIOD_US;

  // A knob tells nothing of the future, so the whole preview holds its present value.
  float r[DPC_PREVIEW + 1], setpoint = readScaled(SETPOINT_PIN);
  for (float &ahead : r) ahead = setpoint;

  float y = readScaled(SENSOR_PIN), u;
  unsigned status = dpc_step(&controller, &y, r, &u);
  drive(u);
  digitalWrite(LED_BUILTIN, status != 0);
}
