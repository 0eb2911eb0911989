#include "_engine/operators/dense/sums.h"

namespace {

constexpr Size block_rows = 256;

// A task has the same columns of every sum of one left side.
struct Columns {
    Size offset, count;  // within the sum
    Columns(const Sum& sum, Size part, Size parts) {
        const Range units(divide_up(sum.width, column_unit), part, parts);
        const Size first = std::max(units.first * column_unit, sum.first);
        offset = first - sum.first;
        count = std::max<Size>(0, std::min(units.end * column_unit, sum.first + sum.count) - first);
    }
};

}  // namespace

double work_of(const Sum* sums, Size count, Size rows) {
    double work = 0;
    for (Size i = 0; i < count; ++i) work += double(sums[i].count) * double(sums[i].inputs + 8) * double(rows + 16);
    return work;
}

void store_totals(const double* totals, Size count, Size itemsize, bool accumulate, char* out) {
    const auto store = [=](auto* values) {
        for (Size i = 0; i < count; ++i) values[i] = accumulate ? values[i] + totals[i] : totals[i];
    };
    if (itemsize == 4) store(reinterpret_cast<float*>(out));
    else store(reinterpret_cast<double*>(out));
}

int sum_gradients(const Backend& backend, const Sum* sums, Size count, Size rows, bool accumulate, Team& team) {
    const Size item = backend.kernels->itemsize;
    Size widest = 1, columns = 0;
    for (Size i = 0; i < count; ++i) widest = std::max(widest, sums[i].width), columns += sums[i].count;
    const Size threads = std::clamp(mp_threads_for(work_of(sums, count, rows)), 1, team.size);
    const Size parts = std::min(threads, divide_up(widest, column_unit));
    const Size scratch_bytes = OUTER_SCRATCH_BYTES + round_up(columns * Size(sizeof(double)), line_bytes);
    const Block scratch = new_block(parts, scratch_bytes);
    if (!scratch) return MP_NO_MEMORY;

    run_tasks(team, parts, [&](Size part, int thread) {
        char* own = scratch.get() + part * scratch_bytes;
        double* const all_totals = reinterpret_cast<double*>(own + OUTER_SCRATCH_BYTES);
        const auto each = [&](auto body) {
            double* totals = all_totals;
            for (const Sum* sum = sums; sum < sums + count; totals += sum++->count)
                if (const Columns share(*sum, part, parts); share.count) body(*sum, share, totals);
        };
        each([&](const Sum& sum, Columns share, double* totals) {
            if (sum.bias) std::fill_n(totals, share.count, 0.0);
            if (!rows && !accumulate && sum.inputs)
                copy_row(sum.out + share.offset * sum.inputs * item, nullptr, share.count * sum.inputs * item);
        });
        for (Size block = 0, blocks = divide_up(rows, block_rows); block < blocks; ++block) {
            if (block && mp_team_stopped(&team, thread)) return;
            const Range these(rows, block, blocks);
            each([&](const Sum& sum, Columns share, double* totals) {
                const Rows left = submatrix(sum.left, these.first, (sum.first + share.offset) * item);
                const Outer outer{these.size(), share.count, sum.inputs, left, submatrix(sum.right, these.first),
                                  submatrix({sum.out, sum.inputs * item}, share.offset), accumulate || block};
                if (sum.inputs) backend.outer(&outer, own);
                if (sum.bias) backend.kernels->column_sums(left, {}, these.size(), share.count, totals);
            });
        }
        each([&](const Sum& sum, Columns share, double* totals) {
            if (sum.bias) store_totals(totals, share.count, item, accumulate, sum.bias + share.offset * item);
        });
    });
    return status_of(team);
}
