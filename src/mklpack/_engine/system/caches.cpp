#include "_engine/system/caches.h"

#include <unistd.h>

#include <cstdio>

namespace {

ptrdiff_t ask_system() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
    long kilobytes = 0;  // on Arm only the kernel knows, and in a virtual machine perhaps nobody
    if (FILE* file = std::fopen("/sys/devices/system/cpu/cpu0/cache/index2/size", "re")) {
        if (std::fscanf(file, "%ldK", &kilobytes) != 1) kilobytes = 0;
        std::fclose(file);
    }
    return (kilobytes > 0 ? kilobytes : 512) * 1024;
}

const ptrdiff_t bytes = ask_system();

}  // namespace

ptrdiff_t core_cache_bytes() { return bytes; }
