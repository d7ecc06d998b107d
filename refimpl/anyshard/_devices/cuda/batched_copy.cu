// One launch runs any number of strided byte copies. copy_table.py writes the table that it reads.
//
// A copy is a number of rows, a row is a number of units, and a block moves one tile of units.
// A transposed copy has no long rows. Its tiles are squares, which a block turns in shared memory.

#ifndef CHECK_ACCESS  // The host build checks bounds and alignment here.
#define CHECK_ACCESS(address, size)
#endif

typedef unsigned long long u64;  // Addresses wrap around, which is how a negative stride works.

constexpr int THREADS = 256;
constexpr int UNITS_PER_THREAD = 4;  // A thread starts all its loads before its first store.
constexpr int AT_ONCE = 2;           // when realigning, which takes more registers
constexpr u64 MOST_EVEN_UNITS = 1u << 31;

// Ways to copy, beside those that are named by their unit's size.
constexpr u64 REALIGNED = 0, TURNED = 32, TURNED_WIDE = 33;

extern __shared__ u64 square[];  // Only a launch with a transposed copy has any.

struct alignas(16) Wide {
    u64 low, high;
};

struct Dimension {
    u64 extent, source_stride, target_stride;
};

struct Copy {
    u64 first_tile;
    u64 source, target;
    u64 width;       // bytes in a row
    u64 word;        // bytes in a unit, which divide every address; or another way to copy
    u64 row_units;   // units in a row, or squares in a plane
    u64 units;       // in all rows
    u64 dimensions;  // where its Dimensions start, innermost first, in words after the last Copy
};

struct Place {
    u64 source, target;  // of the row
    u64 unit;            // within the row
};

template <class Word>
__device__ __forceinline__ Word& at(u64 address) {
    CHECK_ACCESS(address, sizeof(Word));
    return *reinterpret_cast<Word*>(address);
}

// Finds the units of any copy. Division is slow, so none is done for the outermost dimension.
struct AnyRows {
    const Copy& copy;
    const Dimension* inner;

    __device__ __forceinline__ bool has(u64 unit) const { return unit < copy.units; }

    __device__ __forceinline__ Place locate(u64 unit) const {
        u64 rest = unit < copy.row_units ? 0 : unit / copy.row_units;
        Place place = {copy.source, copy.target, unit - rest * copy.row_units};
#pragma unroll 1
        for (const Dimension* dimension = inner; rest; ++dimension) {
            const u64 outer = rest < dimension->extent ? 0 : rest / dimension->extent;
            const u64 index = rest - outer * dimension->extent;
            place.source += index * dimension->source_stride;
            place.target += index * dimension->target_stride;
            rest = outer;
        }
        return place;
    }
};

// The same for evenly spaced rows, as nearly all are: from registers, in 32 bits, with no branch.
struct EvenRows {
    u64 source, target, source_stride, target_stride;
    unsigned row_units, units;

    __device__ __forceinline__ bool has(unsigned unit) const { return unit < units; }

    __device__ __forceinline__ Place locate(unsigned unit) const {
        const unsigned row = unit / row_units;
        return {source + row * source_stride, target + row * target_stride, unit - row * row_units};
    }
};

template <class Word, class Rows>
__device__ __forceinline__ void copy_words(const Rows& rows, u64 first) {
    Word words[UNITS_PER_THREAD] = {};
    u64 targets[UNITS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; ++i) {
        if (!rows.has(first + i * THREADS)) continue;
        const Place place = rows.locate(first + i * THREADS);
        words[i] = at<Word>(place.source + place.unit * sizeof(Word));
        targets[i] = place.target + place.unit * sizeof(Word);
    }
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; ++i) {
        if (targets[i]) at<Word>(targets[i]) = words[i];
    }
}

// Bytes `skip` to `skip + 16` of two words end to end.
__device__ __forceinline__ Wide spliced(Wide first, Wide second, unsigned skip) {
    const u64 low = skip < 8 ? first.low : first.high;
    const u64 middle = skip < 8 ? first.high : second.low;
    const u64 high = skip < 8 ? second.low : second.high;
    const unsigned bits = skip % 8 * 8;
    if (!bits) return {low, middle};
    return {low >> bits | middle << (64 - bits), middle >> bits | high << (64 - bits)};
}

// For long rows at odd addresses, as a flat range has. A unit is an aligned 16 bytes of the target,
// spliced from two aligned loads. Where those would reach past the row, bytes move one by one.
template <class Rows>
__device__ __forceinline__ void realign_units(const Rows& rows, long long width, u64 first) {
    Wide lower[AT_ONCE] = {}, upper[AT_ONCE] = {};
    unsigned skips[AT_ONCE] = {};
    u64 targets[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
        if (!rows.has(first + i * THREADS)) continue;
        const Place place = rows.locate(first + i * THREADS);
        const long long start = place.unit * 16 - place.target % 16;
        const unsigned skip = (place.source + start) % 16;
        const long long load = start - skip;
        if (load >= 0 && load + (skip ? 32 : 16) <= width) {
            lower[i] = at<Wide>(place.source + load);
            upper[i] = at<Wide>(place.source + load + (skip ? 16 : 0));
            skips[i] = skip;
            targets[i] = place.target + start;
        } else {
            const long long stop = start + 16 < width ? start + 16 : width;
#pragma unroll 1
            for (long long byte = start < 0 ? 0 : start; byte < stop; ++byte) {
                at<unsigned char>(place.target + byte) = at<unsigned char>(place.source + byte);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
        if (targets[i]) at<Wide>(targets[i]) = spliced(lower[i], upper[i], skips[i]);
    }
}

template <class Rows>
__device__ __forceinline__ void copy_realigned(const Rows& rows, long long width, u64 first) {
#pragma unroll 1
    for (int i = 0; i < UNITS_PER_THREAD; i += AT_ONCE) {
        realign_units(rows, width, first + i * THREADS);
    }
}

// The first dimension is adjacent in the source, and the second in the target. A square is read along
// the one and written along the other, a Vector at a time, so that both sides use whole cache lines.
template <class Word, class Vector, int SIDE>
__device__ __forceinline__ void turn_square(const Copy& copy, const Dimension* inner, u64 tile) {
    constexpr int WORDS = sizeof(Vector) / sizeof(Word), ROWS = THREADS / (SIDE / WORDS);
    constexpr int PASSES = SIDE / ROWS, IN_FLIGHT = PASSES < 8 ? PASSES : 8;
    constexpr int PITCH = SIDE + (sizeof(Word) + 3) / 4 * 4 / sizeof(Word);  // across the banks
    union Words {
        Vector all;
        Word each[WORDS];
    };
    Word(*words)[PITCH] = reinterpret_cast<Word(*)[PITCH]>(square);
    const Dimension across = inner[0], down = inner[1];
    const Place plane = AnyRows{copy, inner + 2}.locate(tile);
    const unsigned squares_across = (across.extent + SIDE - 1) / SIDE, number = plane.unit;
    const u64 left = u64(number % squares_across) * SIDE, top = u64(number / squares_across) * SIDE;
    const int columns = across.extent - left < SIDE ? across.extent - left : SIDE;
    const int rows = down.extent - top < SIDE ? down.extent - top : SIDE;
    const int along = threadIdx.x % (SIDE / WORDS) * WORDS, line = threadIdx.x / (SIDE / WORDS);

    u64 source = plane.source + (top + line) * down.source_stride + (left + along) * sizeof(Word);
#pragma unroll 1
    for (int row = line; along < columns && row < rows; row += IN_FLIGHT * ROWS) {
        Words read[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i, source += ROWS * down.source_stride) {
            if (row + i * ROWS < rows) read[i].all = at<Vector>(source);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * WORDS; ++i) {
            words[row + i / WORDS * ROWS][along + i % WORDS] = read[i / WORDS].each[i % WORDS];
        }
    }
    __syncthreads();
    u64 target = plane.target + (left + line) * across.target_stride + (top + along) * sizeof(Word);
#pragma unroll 2
    for (int column = line; along < rows && column < columns; column += ROWS) {
        Words written;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) written.each[i] = words[along + i][column];
        at<Vector>(target) = written.all;
        target += ROWS * across.target_stride;
    }
}

template <class Word, int SIDE>
__device__ __forceinline__ void copy_turned(const Copy& copy, const Dimension* inner, u64 tile) {
    switch (copy.word) {
        case TURNED: return turn_square<Word, Word, SIDE>(copy, inner, tile);
        case TURNED_WIDE: return turn_square<Word, Wide, SIDE>(copy, inner, tile);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
batched_copy(const Copy* __restrict__ copies, u64 count) {
    unsigned number = 0;  // of the last copy that starts at or before this block's tile
    for (unsigned stop = count; stop - number > 1;) {
        const unsigned middle = (number + stop) / 2;
        if (copies[middle].first_tile <= blockIdx.x) {
            number = middle;
        } else {
            stop = middle;
        }
    }
    const Copy& copy = copies[number];
    const Dimension* inner = reinterpret_cast<const Dimension*>(
        reinterpret_cast<const u64*>(copies + count) + copy.dimensions);
    const u64 tile = blockIdx.x - copy.first_tile;
    const u64 first = tile * (THREADS * UNITS_PER_THREAD) + threadIdx.x;
    const Dimension spacing = *inner;
    if (copy.units < MOST_EVEN_UNITS && copy.units == spacing.extent * copy.row_units) {
        const EvenRows rows = {copy.source, copy.target, spacing.source_stride, spacing.target_stride,
                               unsigned(copy.row_units), unsigned(copy.units)};
        if (copy.word == 16) return copy_words<Wide>(rows, first);
        if (copy.word == REALIGNED) return copy_realigned(rows, copy.width, first);
    }
    const AnyRows rows = {copy, inner};
    switch (copy.word) {
        case 16: return copy_words<Wide>(rows, first);
        case 8: return copy_words<u64>(rows, first);
        case 4: return copy_words<unsigned>(rows, first);
        case 2: return copy_words<unsigned short>(rows, first);
        case 1: return copy_words<unsigned char>(rows, first);
        case REALIGNED: return copy_realigned(rows, copy.width, first);
    }
    switch (copy.width) {
        case 8: return copy_turned<u64, 64>(copy, inner, tile);
        case 4: return copy_turned<unsigned, 64>(copy, inner, tile);
        case 2: return copy_turned<unsigned short, 128>(copy, inner, tile);
        case 1: return copy_turned<unsigned char, 128>(copy, inner, tile);
    }
}
