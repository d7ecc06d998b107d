// Builds batched_copy.cu for the host, and runs its launch grid one thread at a time.

#include <algorithm>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local
// All threads run as far as the barrier, and then each runs again from the start and goes past it.
#define __syncthreads() \
    if (!past_barrier) return void(at_barrier = true)
#define CHECK_ACCESS(address, size) check_access(address, size)

enum Fault { NONE, MISALIGNED, OUT_OF_BOUNDS, WRONG_BLOCK_SIZE, BEYOND_SHARED };

struct Index {
    unsigned x;
};

static thread_local Index blockIdx, threadIdx;
static thread_local bool at_barrier, past_barrier;
// The start and the stop of each allocation, in order.
static thread_local const unsigned long long *bounds, *bounds_end;

static void check_access(unsigned long long address, unsigned long long size) {
    if (address % size) throw MISALIGNED;
    const unsigned long long* stop = std::upper_bound(bounds, bounds_end, address);
    if ((stop - bounds) % 2 == 0 || address + size > *stop) throw OUT_OF_BOUNDS;
}

#include "batched_copy.cu"

constexpr u64 SHARED_WORDS = 48 * 1024 / 8, JUNK = 0xCDCDCDCDCDCDCDCD;
thread_local u64 square[SHARED_WORDS];

static void run_threads(u64 table, u64 count) {
    for (threadIdx.x = THREADS; threadIdx.x-- > 0;) {
        batched_copy(reinterpret_cast<const Copy*>(table), count);
    }
}

extern "C" int run_blocks(u64 first, u64 stop, u64 threads, u64 shared_bytes, u64 table, u64 count,
                          const u64* allocations, u64 allocation_count) {
    if (threads != THREADS) return WRONG_BLOCK_SIZE;
    bounds = allocations;
    bounds_end = allocations + 2 * allocation_count;
    std::fill(square, square + SHARED_WORDS, JUNK);
    try {
        // Backwards, since a GPU promises no order and forwards would hide a reliance on one.
        for (u64 block = stop; block-- > first;) {
            blockIdx.x = block;
            std::fill(square, square + shared_bytes / 8, JUNK);
            at_barrier = past_barrier = false;
            run_threads(table, count);
            past_barrier = true;
            if (at_barrier) run_threads(table, count);
        }
    } catch (Fault fault) {
        return fault;
    }
    const auto is_junk = [](u64 word) { return word == JUNK; };
    return std::all_of(square + shared_bytes / 8, square + SHARED_WORDS, is_junk) ? NONE
                                                                                  : BEYOND_SHARED;
}
