// Four chains, each of which folds 16 bytes at a time through a 128-bit product. That is about as quick as memory.
#include "_bindings/onnxruntime/checksum.h"

#include <cstring>

namespace {

constexpr size_t checksum_chains = 4, checksum_step = 16 * checksum_chains;
// The fractional parts of the square roots of 2, 3, 5 and 7.
constexpr uint64_t checksum_keys[checksum_chains] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                                     0xa54ff53a5f1d36f1};

uint64_t folded_product(uint64_t a, uint64_t b) {
    const __uint128_t product = __uint128_t(a) * b;
    return uint64_t(product) ^ uint64_t(product >> 64);
}

}  // namespace

uint64_t mklpack_checksum(const void* data, size_t bytes) {
    uint64_t sums[checksum_chains] = {checksum_keys[1], checksum_keys[2], checksum_keys[3], checksum_keys[0]};
    const auto add = [&](const char* step) {
#pragma GCC unroll 4
        for (size_t chain = 0; chain < checksum_chains; ++chain) {
            uint64_t words[2];
            std::memcpy(words, step + chain * sizeof words, sizeof words);
            sums[chain] += folded_product(words[0] ^ checksum_keys[chain], words[1] ^ sums[chain]);
        }
    };
    const char* next = static_cast<const char*>(data);
    for (size_t steps = bytes / checksum_step; steps > 0; --steps, next += checksum_step) add(next);
    char last[checksum_step] = {};
    if (bytes % checksum_step) std::memcpy(last, next, bytes % checksum_step);
    add(last);

    uint64_t total = bytes;
    for (size_t chain = 0; chain < checksum_chains; ++chain)
        total = folded_product(total ^ checksum_keys[chain], sums[chain]);
    return total;
}
