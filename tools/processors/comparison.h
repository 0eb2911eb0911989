// Arrays that end at a guard page, and the comparison of their values with recorded ones.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "_engine/engine.h"

using Size = ptrdiff_t;

[[noreturn]] inline void stop(const char* reason) {
    std::printf("%s\n", reason);
    std::exit(2);
}

inline void succeed(int status) {
    if (status != MP_OK) stop("a call failed");
}

// Memory that ends at a page which may not be touched. The page before it holds the size of the mapping.
inline char* new_guarded(Size bytes) {
    const Size page = sysconf(_SC_PAGESIZE), mapped = ((bytes + page - 1) / page + 2) * page;
    char* start = static_cast<char*>(mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
    if (start == MAP_FAILED || mprotect(start + mapped - page, page, PROT_NONE)) stop("no memory");
    *reinterpret_cast<Size*>(start) = mapped;
    return start + mapped - page - bytes;
}

inline void free_guarded(void* data) {
    const Size page = sysconf(_SC_PAGESIZE);
    Size* start = reinterpret_cast<Size*>((reinterpret_cast<intptr_t>(data) & -page) - page);
    munmap(start, *start);
}

// What is being run: one operator, in one precision.
struct Trial {
    const char* name;
    Size item;
    int precision;
    double tolerance;  // as a share of a result's largest value
    FILE* record;
    bool recording;
    uint32_t random = 1;
    int results = 0, failures = 0;
    double worst = 0;

    Backend backend() const { return mp_backend(MP_NATIVE, item, precision); }
};

// It starts with random values below `scale` in size, which are the same in float32 and on every processor.
class Array {
public:
    Array(Trial& trial, Size count, double scale = 1) : trial_(trial), count_(count) {
        data = new_guarded(count * trial.item);
        for (Size i = 0; i < count; ++i) {
            trial.random = trial.random * 1664525 + 1013904223;
            const float value = float(int32_t(trial.random) * 0x1p-31 * scale);
            if (trial.item == 4) reinterpret_cast<float*>(data)[i] = value;
            else reinterpret_cast<double*>(data)[i] = value;
        }
    }
    Array(const Array&) = delete;
    ~Array() { free_guarded(data); }

    Rows rows(Size length) const { return {data, length * trial_.item}; }

    void compare() const {
        double largest = 1e-30, error = 0;
        for (Size i = 0; i < count_; ++i) {
            const double value = at(i);
            double expected = value;
            const size_t moved = trial_.recording ? std::fwrite(&expected, sizeof expected, 1, trial_.record)
                                                  : std::fread(&expected, sizeof expected, 1, trial_.record);
            if (!moved) stop("the record is cut short");
            const double difference = std::fabs(value - expected);
            if (std::fabs(expected) > largest) largest = std::fabs(expected);
            if (!(difference <= error)) error = std::isnan(difference) ? INFINITY : difference;
        }
        error /= largest;
        trial_.worst = std::fmax(trial_.worst, error);
        ++trial_.results;
        if (error <= trial_.tolerance) return;
        ++trial_.failures;
        std::printf("\nWRONG in %s: result %d, of %td values, by %.1e\n", trial_.name, trial_.results, count_, error);
    }

    char* data;

private:
    double at(Size i) const {
        return trial_.item == 4 ? reinterpret_cast<float*>(data)[i] : reinterpret_cast<double*>(data)[i];
    }

    Trial& trial_;
    Size count_;
};

template <class... Arrays>
void compare(const Arrays&... arrays) {
    (arrays.compare(), ...);
}
