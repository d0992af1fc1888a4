// The seed that MLX's global generator gives, worked out here because evaluating MLX's own
// operations costs many draws. arrays/mlx.py checks this against MLX before it relies on it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace tokensampler {
namespace {

using Pair = std::pair<uint32_t, uint32_t>;

// Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw, SC11).
Pair threefry(Pair key, Pair counter) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  uint32_t a = counter.first + keys[0], b = counter.second + keys[1];
  for (uint32_t group = 0; group < 5; ++group) {
    for (const int bits : kRotations[group % 2]) a += b, b = (b << bits | b >> (32 - bits)) ^ a;
    a += keys[(group + 1) % 3], b += keys[(group + 2) % 3] + group + 1;
  }
  return {a, b};
}

// mx.random.randint(0, 2^31 - 1) scales a float32 from [0, 1).
uint64_t integer_of(uint32_t bits) { return uint64_t(std::min(float(bits), 0x1.fffffep31f) / 2); }

// The generator's next state, as mx.random.seed takes it, and the seed.
std::pair<uint64_t, uint64_t> next_mlx_seed(Pair state) {
  const Pair first = threefry(state, {0, 2}), second = threefry(state, {1, 3});
  const Pair bits = threefry({first.second, second.second}, {0, 1});
  return {uint64_t{first.first} << 32 | second.first,
          integer_of(bits.second) << 32 | integer_of(bits.first)};
}

}  // namespace

void bind_mlx_seed(nanobind::module_& module) { module.def("next_mlx_seed", &next_mlx_seed); }

}  // namespace tokensampler
