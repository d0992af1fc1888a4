// All that the kernels know of CUDA. metal/prelude.h explains these names. No pragma keeps a
// multiply from being fused with an add, so compiler.py passes --fmad=false.

#define TS_DEVICE
#define TS_SHARED
#define TS_OWN
#define TS_SHAPE
#define TS_GROUP_VARIABLE __shared__
#define TS_CONSTANT constexpr
#define TS_FUNCTION __device__ inline

namespace tokensampler {

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef u32 Atomic;

TS_FUNCTION u32 bits_of(float value) { return __float_as_uint(value); }
TS_FUNCTION float float_of(u32 bits) { return __uint_as_float(bits); }
TS_FUNCTION float round_to_even(float value) { return rintf(value); }
TS_FUNCTION u32 leading_zeros(u32 value) { return u32(__clz(int(value))); }

TS_FUNCTION void sync_group() { __syncthreads(); }

// These two need not be atomic, since the kernels put a barrier between them and any other thread's
// use of the counter.
TS_FUNCTION u32 read_counter(Atomic* counter) { return *counter; }
TS_FUNCTION void set_counter(Atomic* counter, u32 value) { *counter = value; }

TS_FUNCTION void raise_counter(Atomic* counter, u32 value) { atomicMax(counter, value); }
TS_FUNCTION u32 add_to_counter(Atomic* counter, u32 amount) { return atomicAdd(counter, amount); }

}  // namespace tokensampler
