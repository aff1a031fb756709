// Copies many small pieces in one launch, between a GPU's memory and page-locked memory or its own.
// Each warp takes a piece at a time. It includes nothing, so that NVRTC needs no headers.

typedef unsigned long long Size;

// Block i's piece lies at `source + i * source_stride`; likewise its target.
struct Piece {
    Size source, source_stride, target, target_stride, length;
};

struct alignas(16) Wide {
    Size low, high;
};

enum { LANES = 32, WORDS_AT_ONCE = 4 };

// A read over the bus is slow to answer, so each lane asks for several words before it writes any.
template <typename Word>
__device__ void copy_as(Size target, Size source, Size length, unsigned lane) {
    const Word *from = (const Word *)source;
    Word *to = (Word *)target;
    const Size words = length / sizeof(Word);
    for (Size first = lane; first < words; first += LANES * WORDS_AT_ONCE) {
        Word held[WORDS_AT_ONCE] = {};
        for (int i = 0; i < WORDS_AT_ONCE; i++)
            if (first + i * LANES < words) held[i] = from[first + i * LANES];
        for (int i = 0; i < WORDS_AT_ONCE; i++)
            if (first + i * LANES < words) to[first + i * LANES] = held[i];
    }
    const Size rest = words * sizeof(Word) + lane;
    if (rest < length) ((char *)target)[rest] = ((const char *)source)[rest];
}

// `ids` has a source and a target for each block.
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
