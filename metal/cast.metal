// Casts. Loading widens to float and storing rounds to nearest even, so `map` is all they need.
#include "activations.h"

// A cast does so little that the loop's own instructions count.
template <>
struct WholeBlock<Identity> {
  enum { packs = 4 };
};

// variants: map<Identity, X, Y> for X in floats; Y in floats
// variants: map<Silu, X, float> for X in halves
// variants: map_backward<Silu, X, float> for X in halves
