// Casts. Loading widens to float and storing rounds to nearest even, so `map` is all they need.
#include "activations.h"

// A cast does so little for each element that a CPU gains from a longer turn of the loop.
template <>
struct MapRegisters<Identity> {
  enum { count = 4 };
};

// variants: map<Identity, X, Y> for X in floats; Y in floats
// variants: map<Silu, X, float> for X in halves
// variants: map_backward<Silu, X, float> for X in halves
