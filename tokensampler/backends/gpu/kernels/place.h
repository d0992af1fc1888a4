// Where a thread is, and the tables that it reads. A back end's prelude.h comes before this.

namespace tokensampler {

TS_CONSTANT u32 THREAD_BITS = 8;
TS_CONSTANT u32 THREADS = 1u << THREAD_BITS;  // in a group; some chips refuse more

// A lane of the group that works on one part of one row. The launcher defines it as `place`.
struct Place {
  u32 lane, part, row, rows;
};

// One row of a table. A table of m rows serves m equal runs of the rows of scores.
template <typename T>
struct Entry {
  const TS_DEVICE T* values;
  u32 width;
};

template <typename T>
TS_FUNCTION Entry<T> entry_of(Place place, const TS_DEVICE T* table, const TS_SHAPE int* shape) {
  const u32 index = place.row / (place.rows / u32(shape[0])), width = u32(shape[1]);
  const Entry<T> entry = {table + u64(index) * width, width};
  return entry;
}

// MLX moves a very small input to another address space, which would change its type in the kernel.
// So a table with only a few numbers for each row is padded to this width.
TS_CONSTANT u32 PADDED_WIDTH = 8;

}  // namespace tokensampler
