#pragma once

// c0 + c1 x + c2 x^2 + ..., by Horner's rule.
INLINE real polynomial(real x, float c0, float c1) {
  return fma(x, c1, c0);
}
template <typename... Rest>
INLINE real polynomial(real x, float c0, float c1, float c2, Rest... rest) {
  return fma(x, polynomial(x, c1, c2, rest...), c0);
}

// log(1 + x), for 1 + x between sqrt(1/2) and sqrt(2).
INLINE real log1p_near_zero(real x) {
  return x *
      polynomial(x, 1.0f, -0.49999988f, 0.333341856f, -0.25002074f, 0.199568335f, -0.165623936f,
                 0.149522676f, -0.143668399f, 0.0872234915f);
}
