// The flags of plan.Status.
#include "place.h"

namespace tokensampler {

TS_CONSTANT u32 STATUS_NAN = 1;
TS_CONSTANT u32 STATUS_INFINITE = 2;
TS_CONSTANT u32 STATUS_EMPTY = 4;

// A row with +inf or nothing left ends at its first cut or temperature.
TS_FUNCTION bool has_ended(u32 status) { return (status & (STATUS_INFINITE | STATUS_EMPTY)) != 0; }

}  // namespace tokensampler
