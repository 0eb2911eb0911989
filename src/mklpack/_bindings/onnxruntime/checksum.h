// The checksum of converted files. They store its results, so it must never change.
#pragma once

#include <stddef.h>
#include <stdint.h>

extern "C" __attribute__((visibility("default"))) uint64_t mklpack_checksum(const void* data, size_t bytes);
