#pragma once
#include "layout.h"

struct MapParams {
  Rows rows;
  Operand x;
  Operand y;
};

struct MapBackwardParams {
  Rows rows;
  Operand dy;
  Operand x;
  Operand dx;
};
