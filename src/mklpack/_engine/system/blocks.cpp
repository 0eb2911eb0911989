#include "_engine/system/blocks.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>

#include "_engine/system/system.h"

namespace {

struct alignas(64) Header {
    size_t bytes;   // what follows the header
    size_t mapped;  // the size of the mapping; 0 if the block came from malloc
    bool sparse;
    void* allocation = nullptr;  // what malloc gave
};

constexpr size_t cache_bytes = 256 << 20;
constexpr size_t mapping_unit = 64 << 10;  // a multiple of any page size
constexpr unsigned cache_slots = 64;
constexpr std::align_val_t header_alignment{alignof(Header)};

#ifdef __SANITIZE_ADDRESS__
constexpr bool plain_malloc = true;  // so that the sanitizer sees each block's ends and lifetime
#else
constexpr bool plain_malloc = false;
#endif

struct Slot {
    std::atomic<Header*> block{nullptr};
    // Only hints: the block may change hands between the reads.
    std::atomic<size_t> bytes{0};
    std::atomic<bool> sparse{false};
};
Slot cache[cache_slots];
std::atomic<size_t> cached{0};
std::atomic<unsigned> hand{0};

Header* take(Slot& slot) {
    Header* block = slot.block.exchange(nullptr);
    if (block) cached -= block->mapped;
    return block;
}

void unmap(Header* block) {
    if (block) unmap_pages(block, block->mapped);
}

Header* map(size_t bytes, bool sparse) {
    const size_t size = (bytes + sizeof(Header) + mapping_unit - 1) / mapping_unit * mapping_unit;
    Header* block = static_cast<Header*>(map_pages(size, sparse));
    if (block) *block = Header{size - sizeof(Header), size, sparse};
    return block;
}

// The smallest cached block of that kind that wastes at most a third. A sparse one saves most, since MKL writes a
// little of many pages; but it must be of the very size, or the pages that it has touched would be the wrong ones.
Header* reuse(size_t bytes, bool sparse) {
    Slot* best = nullptr;
    size_t best_bytes = bytes + (sparse ? 0 : bytes / 2) + mapping_unit;
    for (Slot& slot : cache) {
        const size_t size = slot.bytes.load(std::memory_order_relaxed);
        if (size >= bytes && size <= best_bytes && slot.sparse.load(std::memory_order_relaxed) == sparse &&
            slot.block.load(std::memory_order_relaxed))
            best = &slot, best_bytes = size;
    }
    Header* block = best ? take(*best) : nullptr;
    if (block && block->bytes >= bytes && block->sparse == sparse) return block;
    unmap(block);
    return nullptr;
}

// When the cache is full, slots are emptied in rotation.
void keep(Header* block) {
    const Header kept = *block;
    cached += block->mapped;
    for (unsigned i = 0; i < cache_slots && cached > cache_bytes; ++i) unmap(take(cache[hand++ % cache_slots]));
    for (;; unmap(take(cache[hand++ % cache_slots]))) {
        for (Slot& slot : cache) {
            Header* empty = nullptr;
            if (!slot.block.load(std::memory_order_relaxed) && slot.block.compare_exchange_strong(empty, block)) {
                slot.sparse.store(kept.sparse, std::memory_order_relaxed);
                return slot.bytes.store(kept.bytes, std::memory_order_relaxed);
            }
        }
    }
}

}  // namespace

void* mp_block_new(size_t bytes, int sparse) {
    if (bytes > PTRDIFF_MAX / 2) return nullptr;
    if (!sparse && (plain_malloc || bytes < BLOCK_LARGE_BYTES)) {
        // Aligned by hand: an aligned allocation takes several times as long, which a short call feels. The sanitizer
        // must see the block's true end.
        const size_t slack = plain_malloc ? 0 : alignof(Header);
        void* memory = plain_malloc ? operator new(sizeof(Header) + bytes, header_alignment, std::nothrow)
                                    : std::malloc(sizeof(Header) + bytes + slack);
        if (!memory) return nullptr;
        Header* block = reinterpret_cast<Header*>((reinterpret_cast<uintptr_t>(memory) + slack) & -alignof(Header));
        *block = Header{bytes, 0, false, memory};
        return block + 1;
    }
    Header* block = reuse(bytes, sparse);
    if (!block) block = map(bytes, sparse);
    if (!block) {
        mp_block_empty_cache();
        block = map(bytes, sparse);
    }
    return block ? block + 1 : nullptr;
}

size_t mp_block_bytes(const void* block) { return (static_cast<const Header*>(block) - 1)->bytes; }

void mp_block_free(void* memory) {
    if (!memory) return;
    Header* block = static_cast<Header*>(memory) - 1;
    if (!block->mapped && plain_malloc) operator delete(block->allocation, header_alignment);
    else if (!block->mapped) std::free(block->allocation);
    else if (block->mapped > cache_bytes / 4) unmap(block);
    else keep(block);
}

void mp_block_empty_cache() {
    for (Slot& slot : cache) unmap(take(slot));
    trim_heap();  // the small blocks went back to malloc, which keeps them too
}
