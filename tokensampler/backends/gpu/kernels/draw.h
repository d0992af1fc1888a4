// From the survivors' weights to a token, as in reference/draw.py.
#include "philox.h"
#include "weigh.h"

namespace tokensampler {

struct Drawn {
  u32 token;
  u64 mass, weight;
  u64 last;  // the rank of the last survivor
};

// The mass of 2^bits ids: whole tiles, or a part of one.
TS_FUNCTION u64 mass_of(Row row, Survey survey, u64 cut, const TS_DEVICE u64* tile_masses,
                        u32 first, u32 bits) {
  const u32 end = lesser(first + (1u << bits), row.scores.size);
  u64 mass = 0;
  for (u32 id = first; id < end; id += bits >= TILE_BITS ? TILE_SIZE : 1u) {
    mass += bits >= TILE_BITS ? tile_masses[row.first_tile + id / TILE_SIZE]
                              : surviving_weight(row, survey, cut, read_rank(row.scores, id));
  }
  return mass;
}

// Memory for `draw_token`: a random word for each bit, and the CDF at the edges of THREADS spans.
TS_CONSTANT u32 DRAW_WORDS = ID_BITS + THREADS + 1;

// Each round has the lanes weigh up to THREADS spans of ids, and settles the bits that pick one.
// Bits above the row's width have no mass on their right, and stay 0.
TS_FUNCTION Drawn draw_token(Group group, Row row, Survey survey, u64 cut, Key key,
                             const TS_DEVICE u64* tile_masses, const TS_DEVICE u64* tile_lasts,
                             TS_SHARED u64* words) {
  Drawn drawn = {id_of(survey.top), TOP_WEIGHT, TOP_WEIGHT, survey.top};
  if (survey.decided) return drawn;
  for (u32 part = group.lane; part < row.tiles; part += THREADS) {
    drawn.last = lesser(drawn.last, tile_lasts[row.first_tile + part]);
  }
  drawn.last = group_min(group, drawn.last);
  if (group.lane < ID_BITS) words[group.lane] = random_word(key, group.lane);

  TS_SHARED u64* edges = words + ID_BITS;
  drawn.token = 0;
  drawn.mass = 0;
  u32 open_bits = greater(bit_length(row.scores.size - 1), 1u);
  while (open_bits != 0) {
    const u32 settled =
        lesser(open_bits > TILE_BITS ? open_bits - TILE_BITS : open_bits, u32(THREAD_BITS));
    open_bits -= settled;
    u64 mass = 0;
    if (group.lane < 1u << settled) {
      const u32 first = drawn.token + (group.lane << open_bits);
      mass = mass_of(row, survey, cut, tile_masses, first, open_bits);
    }
    const Sums sums = group_sums(group, mass);
    edges[group.lane] = sums.before;
    if (group.lane == 0) edges[THREADS] = sums.total;
    sync_group();
    u32 span = 0;
    for (u32 bit = settled; bit-- != 0;) {
      const u64 left = edges[span + (1u << bit)] - edges[span];
      const u64 both = edges[span + (2u << bit)] - edges[span];
      if (mulhi64(words[open_bits + bit], both) >= left) span += 1u << bit;
    }
    drawn.token += span << open_bits;
    drawn.mass = greater(drawn.mass, sums.total);  // the first round's
    drawn.weight = edges[span + 1] - edges[span];  // the last round's
  }
  return drawn;
}

}  // namespace tokensampler
