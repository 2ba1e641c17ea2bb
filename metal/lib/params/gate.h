#pragma once
#include "layout.h"

// Of the clamped SiLU gate. The other gates ignore it.
struct Clamp {
  float alpha;
  float limit;
};

struct GatedParams {
  Rows rows;
  Operand gate;
  Operand up;
  Operand y;
  Clamp clamp;
};

struct GatedBackwardParams {
  Rows rows;
  Operand dy;
  Operand gate;
  Operand up;
  Operand d_gate; // absent unless wanted, as is d_up
  Operand d_up;
  Clamp clamp;
};
