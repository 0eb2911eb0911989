// What an Arm processor offers. Only the operating system can tell.
#pragma once

#ifdef __aarch64__
#include <sys/auxv.h>

inline int has_arm_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif
