#pragma once

// c0 + c1 x + c2 x^2 + ..., by Horner's rule.
INLINE real polynomial(real x, float c0, float c1) {
  return fma(x, c1, c0);
}
template <typename... Rest>
INLINE real polynomial(real x, float c0, float c1, float c2, Rest... rest) {
  return fma(x, polynomial(x, c1, c2, rest...), c0);
}
