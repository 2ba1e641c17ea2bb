#pragma once
#include "layout.h"

struct GatedParams {
  Rows rows;
  Operand gate;
  Operand up;
  Operand y;
};

struct GatedBackwardParams {
  Rows rows;
  Operand dy;
  Operand gate;
  Operand up;
  Operand d_gate; // absent unless wanted, as is d_up
  Operand d_up;
};
