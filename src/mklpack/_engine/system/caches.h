// The size of the processor's cache.
#pragma once

#include <cstddef>

// A core's second-level cache.
ptrdiff_t core_cache_bytes();
