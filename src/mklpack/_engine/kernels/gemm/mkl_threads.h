// The core owns the threads, so each call of MKL is made under a guard that holds it to one.
#pragma once

// MKL takes locks as it sets itself up, which a forked child would inherit held. A fork waits while one of these lives.
class ForkBarrier {
public:
    ForkBarrier();
    ~ForkBarrier();
};

class OneThread {
    const ForkBarrier barrier_;
    const int before_;

public:
    OneThread();
    ~OneThread();
};

// Without bfloat16 instructions, MKL's bfloat16 product ignores MKL's thread count and opens an OpenMP region on
// every thread that calls it.
class OneOpenMpThread {
    const int before_;

public:
    OneOpenMpThread();
    ~OneOpenMpThread();
};
