// The survivors' weights.
#include "row.h"
#include "weights.h"

namespace tokensampler {

// A decided row has one survivor, whose score may be infinite, so its weight is not computed.
TS_FUNCTION u64 surviving_weight(Row row, Survey survey, u64 cut, u64 rank) {
  if (rank < cut) return 0;
  if (survey.decided) return TOP_WEIGHT;
  return weight_of(rank, survey.top, row.scale);
}

// Records the mass of the tile's survivors, and the rank of the last of them.
TS_FUNCTION void weigh_tile(Group group, Row row, Survey survey, u64 cut, u32 part,
                            TS_DEVICE u64* tile_masses, TS_DEVICE u64* tile_lasts) {
  u64 mass = 0, last = survey.top;
  if (tile_top(row, survey, part) >= cut) {
    if (lane_key(row, survey, part, group.lane) >= key_of(cut)) {
      for (u32 step = 0; step < LANE_SIZE; ++step) {
        const u64 rank = read_rank(row.scores, id_in(part, group.lane, step));
        mass += surviving_weight(row, survey, cut, rank);
        if (rank >= cut) last = lesser(last, rank);
      }
    }
    mass = group_sums(group, mass).total;
    last = group_min(group, last);
  }
  if (group.lane == 0) {
    tile_masses[row.first_tile + part] = mass;
    tile_lasts[row.first_tile + part] = last;
  }
}

TS_FUNCTION void write_weights(Place place, Row row, Survey survey, u64 cut,
                               TS_DEVICE u64* weights) {
  for (u32 step = 0; step < LANE_SIZE; ++step) {
    const u32 id = id_in(place.part, place.lane, step);
    if (id >= row.scores.width) break;
    weights[u64(place.row) * row.scores.width + id] =
        surviving_weight(row, survey, cut, read_rank(row.scores, id));
  }
}

}  // namespace tokensampler
