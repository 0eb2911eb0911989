#include "_engine/weights/shared_packs.h"

#include <atomic>
#include <new>
#include <utility>

#include "_engine/weights/once.h"

namespace shared_packs {
namespace {

constexpr double least_shared_bytes = 256 * 1024;

bool is_large(const Matrix& w) { return values_in(w) * double(itemsize_of(w)) >= least_shared_bytes; }

bool same_source(const Matrix& a, const Matrix& b) {
    return a.plain.data == b.plain.data && a.plain.stride == b.plain.stride && a.transposed == b.transposed &&
           a.k == b.k && a.units == b.units && a.gates == b.gates && a.backend.format == b.backend.format &&
           a.backend.kernels == b.backend.kernels;
}

// ---- Whether a pack still holds the live values ----

// MKL's packs are opaque, so they are known by a hash of what they were made from. Any one changed word changes it.
bool is_opaque(const Matrix& w) { return w.backend.format != w.backend.kernels->format; }

uint64_t hash_of(const Matrix& w) {
    const auto mix = [](uint64_t hash, uint64_t word) {
        hash = (hash ^ word) * 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio, which is odd
        return hash ^ hash >> 32;
    };
    const Size rows = w.transposed ? w.gates * w.units : w.k, bytes = (w.transposed ? w.k : w.units) * itemsize_of(w);
    uint64_t chains[8] = {}, total = 0;
    for (Size row = 0; row < rows; ++row) {
        for (Size at = 0; at < bytes; at += sizeof chains) {
            uint64_t words[8] = {};
            if (bytes - at >= Size(sizeof words)) std::memcpy(words, row_at(w.plain, row) + at, sizeof words);
            else std::memcpy(words, row_at(w.plain, row) + at, size_t(bytes - at));
            for (int i = 0; i < 8; ++i) chains[i] = mix(chains[i], words[i]);
        }
    }
    for (const uint64_t chain : chains) total = mix(total, chain);
    return total;
}

// Packs each block again, over a copy of itself, so that the padding is equal too.
bool packs_alike(const Matrix& w, Team& team) {
    const Block copies = new_block(team.size, w.block_bytes);
    if (!copies) return false;
    std::atomic<bool> alike{true};
    run_tasks(team, w.blocks, [&](Size block, int thread) {
        char* copy = copies.get() + thread * w.block_bytes;
        const char* shared = w.packed + block * w.block_bytes;
        const Size unit = block * w.block_units;
        const Plain plain{w.plain, w.transposed, w.k, w.gates, w.units, unit, std::min(w.block_units, w.units - unit)};
        std::memcpy(copy, shared, size_t(w.block_bytes));
        w.backend.kernels->pack_plain(&plain, copy);
        if (std::memcmp(copy, shared, size_t(w.block_bytes))) alike = false;
    });
    return alike && !team.stopped;
}

// ---- The packs that calls are using ----

enum State { PACKING, READY, USELESS };

struct Entry {
    Matrix matrix;
    int process;  // a forked child lacks the threads that would finish or give back its parent's
    Entry* next;
    Size users = 1;
    uint64_t hash = 0;
    std::atomic<State> state{PACKING};
};

// A fork may come between any two stores, so the list changes by single ones.
Entry* entries = nullptr;
int list_holder = 0;

// The entry for these weights, with the caller as a user. `is_new` if the caller must pack it. NULL without memory.
Entry* join(const Matrix& w, bool& is_new) {
    const ProcessLock lock(list_holder);
    for (Entry* entry = entries; entry; entry = entry->next) {
        if (entry->process == lock.process && entry->state != USELESS && same_source(entry->matrix, w)) {
            ++entry->users;
            is_new = false;
            return entry;
        }
    }
    Entry* made = new (std::nothrow) Entry{w, lock.process, entries};
    if (made) __atomic_store_n(&entries, made, __ATOMIC_RELEASE);
    is_new = true;
    return made;
}

void publish(Entry& entry, const Matrix& packed, bool is_good) {
    const ProcessLock lock(list_holder);
    entry.matrix = packed;
    entry.state = is_good ? READY : USELESS;
}

// Leaves the entry that `is_it` picks, and frees it after its last user. False if there is none.
template <class IsIt>
bool leave(IsIt is_it) {
    std::unique_ptr<Entry> unused;
    {
        const ProcessLock lock(list_holder);
        Entry** link = &entries;
        while (*link && !is_it(**link)) link = &(*link)->next;
        if (!*link) return false;
        if (--(*link)->users == 0) unused.reset(std::exchange(*link, (*link)->next));
    }
    if (unused) free_pack(&unused->matrix);
    return true;
}

// Waits for another call's pack, and makes it w's if it has the present values. If not, it leaves the entry.
bool adopt(Entry& entry, Matrix& w, Team& team) {
    while (entry.state == PACKING) mp_pause(lock_patience);
    if (entry.state == READY && (is_opaque(w) ? hash_of(w) == entry.hash : packs_alike(entry.matrix, team))) {
        w = entry.matrix;
        return true;
    }
    entry.state = USELESS;
    leave([&](const Entry& each) { return &each == &entry; });
    return false;
}

struct Loan {
    Entry* entry;
    bool is_new;
};

}  // namespace
}  // namespace shared_packs

int borrow_packs(Matrix* const* matrices, Size count, Team& team) {
    using namespace shared_packs;
    if (std::none_of(matrices, matrices + count, [](const Matrix* w) { return is_large(*w); }))
        return pack_matrices(matrices, count, team);
    const Block memory = new_block(count, sizeof(Loan) + sizeof(Matrix*));
    if (!memory) return MP_NO_MEMORY;
    Loan* loans = reinterpret_cast<Loan*>(memory.get());
    Matrix** to_pack = reinterpret_cast<Matrix**>(loans + count);

    // A call finishes its own packs before it waits for any, so no two calls wait for each other.
    Size packing = 0;
    for (Size i = 0; i < count; ++i) {
        Loan& loan = loans[i] = {nullptr, true};
        if (is_large(*matrices[i])) loan.entry = join(*matrices[i], loan.is_new);
        if (loan.is_new) to_pack[packing++] = matrices[i];
        if (loan.is_new && loan.entry && is_opaque(*matrices[i])) loan.entry->hash = hash_of(*matrices[i]);
    }
    const int status = pack_matrices(to_pack, packing, team);
    for (Size i = 0; i < count; ++i) {
        Entry* entry = loans[i].entry;
        if (!entry || !loans[i].is_new) continue;
        const Matrix& w = *matrices[i];
        publish(*entry, w, status == MP_OK && (!is_opaque(w) || hash_of(w) == entry->hash));
        if (!w.packed) leave([&](const Entry& each) { return &each == entry; });
    }

    packing = 0;
    for (Size i = 0; i < count; ++i)
        if (!loans[i].is_new && !adopt(*loans[i].entry, *matrices[i], team)) to_pack[packing++] = matrices[i];
    return status || !packing ? status : pack_matrices(to_pack, packing, team);
}

void give_back_pack(Matrix& matrix) {
    using namespace shared_packs;
    const auto has_it = [&](const Entry& entry) { return entry.matrix.packed == matrix.packed; };
    if (matrix.packed && is_large(matrix) && leave(has_it)) matrix.packed = nullptr;
    else free_pack(&matrix);
}
