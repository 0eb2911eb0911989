/* The one function of bcryptprimitives.dll that packages written in Rust need. Wine 8 lacks that library. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(BYTE* data, SIZE_T bytes) { return RtlGenRandom(data, (ULONG)bytes); }
