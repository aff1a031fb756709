// Copies many small pieces in one launch, within a GPU or between a GPU and page-locked memory.
// Each warp copies one piece at a time. This file includes nothing, so that NVRTC needs no headers.

typedef unsigned long long Size;

// A part of a block that is contiguous on both sides. In block i it lies at
// `source + i * source_stride` of the source, and at `target + i * target_stride` of the target.
struct Piece {
    Size source, source_stride, target, target_stride, length;
};

// The widest word that a lane loads with one instruction.
struct alignas(16) Wide {
    Size low, high;
};

enum { LANES = 32, WORDS_AT_ONCE = 4 };

// Copies one lane's share of a piece, in words of the given type. A read over the bus has a high
// latency, so each lane loads several words before it stores any.
template <typename Word>
__device__ void copy_as(Size target, Size source, Size length, unsigned lane) {
    const Word *from = (const Word *)source;
    Word *to = (Word *)target;
    const Size words = length / sizeof(Word);
    for (Size first = lane; first < words; first += LANES * WORDS_AT_ONCE) {
        Word loaded[WORDS_AT_ONCE] = {};
        for (int i = 0; i < WORDS_AT_ONCE; i++)
            if (first + i * LANES < words) loaded[i] = from[first + i * LANES];
        for (int i = 0; i < WORDS_AT_ONCE; i++)
            if (first + i * LANES < words) to[first + i * LANES] = loaded[i];
    }
    const Size tail = words * sizeof(Word) + lane;
    if (tail < length) ((char *)target)[tail] = ((const char *)source)[tail];
}

// Copies every piece of every block. `ids` has a source id and a target id for each block.
extern "C" __global__ void copy_blocks(const Piece *pieces, Size piece_count, const unsigned *ids,
                                       Size block_count) {
    const Size thread = (Size)blockIdx.x * blockDim.x + threadIdx.x;
    const Size warps = (Size)gridDim.x * blockDim.x / LANES;
    for (Size item = thread / LANES; item < piece_count * block_count; item += warps) {
        const Piece piece = pieces[item % piece_count];
        const unsigned *pair = ids + 2 * (item / piece_count);
        const Size source = piece.source + pair[0] * piece.source_stride;
        const Size target = piece.target + pair[1] * piece.target_stride;
        if ((source | target) % sizeof(Wide) == 0)
            copy_as<Wide>(target, source, piece.length, thread % LANES);
        else if ((source | target) % sizeof(unsigned) == 0)
            copy_as<unsigned>(target, source, piece.length, thread % LANES);
        else
            copy_as<char>(target, source, piece.length, thread % LANES);
    }
}
