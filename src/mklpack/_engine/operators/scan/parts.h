// How threads share a scan: each part is a slice of one sequence's channels, through all its steps.
#pragma once

#include "_engine/kernels/scan/table.h"
#include "_engine/rows.h"

namespace scans {

// Cuts each of some groups of units, which are channels or heads, into equal slices.
struct Slices {
    Size groups, group_units, units, per_group;

    // A slice has at most `most` units, and a multiple of `grain` unless it is its group's last.
    Slices(Size groups, Size group_units, Size most, Size grain = 1)
        : groups(groups), group_units(group_units),
          units(std::min(group_units, round_up(even_share(group_units, most), grain))),
          per_group(divide_up(group_units, units)) {}

    Size count() const { return groups * per_group; }

    // Narrower ones, if these would leave some threads waiting for the others.
    Slices shared_by(Size threads, Size sequences, Size grain) const {
        Slices slices = *this;
        const auto uneven = [&] {
            const Size parts = sequences * slices.count();
            return 8 * round_up(parts, threads) > 9 * parts;
        };
        while (slices.units > grain && uneven())
            slices = Slices(groups, group_units, (slices.units - 1) / grain * grain, grain);
        return slices;
    }
};

// For the scans whose channels are independent, and lie along the lanes.
inline Slices slices_of_channels(const Kernels* kernels, Size sequences, Size channels, const Team& team) {
    return Slices(1, channels, 256, kernels->lanes).shared_by(team.size, sequences, kernels->lanes);
}

// A team for so many multiply-adds, or their equivalent in time. Decaying states would otherwise end up subnormal.
struct ScanTeam : ScopedTeam {
    ScanTeam(const Threads* threads, double work)
        : ScopedTeam(threads, threads_for_product(threads, work), true, work) {}
};

// Calls body(part, slice) on every part, where `slice` is its place in its group.
template <class Body>
int run_parts(ScanTeam& team, Size sequences, const Slices& slices, Size scratch_bytes, Body body) {
    const Size parts = sequences * slices.count();
    const Block scratch = scratch_bytes ? new_block(std::min<Size>(team.size, parts), scratch_bytes) : nullptr;
    if (scratch_bytes && !scratch) return MP_NO_MEMORY;
    run_tasks(team, parts, [&](Size index, int thread) {
        const Size slice = index % slices.per_group, group = index / slices.per_group % slices.groups;
        const Size first = slice * slices.units, count = std::min(slices.units, slices.group_units - first);
        char* own = scratch.get() + thread * scratch_bytes;
        body(ScanPart{index / slices.count(), group * slices.group_units + first, count, own, &team, thread}, slice);
    });
    return status_of(team);
}

// A gradient that is a sum. Each term has an array of its own, and they are added in a fixed order, so that the result
// does not depend on the threads.
class Terms {
public:
    Terms(const Kernels* kernels, void* total, Size terms, Size values)
        : kernels_(kernels), total_(static_cast<char*>(total)), terms_(terms), values_(values),
          bytes_(values * kernels->itemsize), arrays_(terms == 1 ? nullptr : new_block(terms, bytes_)) {}

    bool failed() const { return terms_ != 1 && !arrays_; }
    void* operator[](Size term) const { return terms_ == 1 ? total_ : arrays_.get() + term * bytes_; }

    void add_up(Team& team) const {
        if (terms_ == 1) return;
        constexpr Size run = 16384;
        run_tasks(team, divide_up(values_, run), [&](Size index, int) {
            const Size offset = index * run * kernels_->itemsize;
            kernels_->scan->add_up({arrays_.get() + offset, bytes_}, terms_, std::min(run, values_ - index * run),
                                   total_ + offset);
        });
    }

private:
    const Kernels* kernels_;
    char* total_;
    Size terms_, values_, bytes_;
    Block arrays_;
};

}  // namespace scans
