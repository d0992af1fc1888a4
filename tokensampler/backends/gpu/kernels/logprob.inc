// A group for each row: the natural logarithm of the token's weight over the mass.
#include "float64.h"

if (place.lane == 0) {
  const TS_DEVICE ts::u64* report = reports + ts::PADDED_WIDTH * ts::u64(place.row);
  const ts::Float64 share =
      ts::over(ts::float64_of(report[1], 0, false), ts::float64_of(report[0], 0, false));
  const ts::Float64 ln_2 = ts::from_bits(numbers[ts::NUMBER_LN_2]);
  logprobs[place.row] = ts::to_float32(ts::times(ts::logarithm(share, numbers), ln_2));
}
