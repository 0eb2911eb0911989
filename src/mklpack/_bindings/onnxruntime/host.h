// What mklpack.onnx tells the nodes of a session that it is making. onnx/_library.py has the other side.
//
// None of this is in the graph, which so holds nothing particular to a machine. A session that other code makes from a
// converted file has no host.
#pragma once

#include <stdint.h>

namespace operators {

// Float32 weights that ONNX Runtime is never given, and so keeps no copy of. They last until the session is made.
struct LentWeights {
    const float* values;
    int64_t count;
};

struct Host {
    int64_t backend;
    int64_t threads;  // in the session's pool, which a node cannot ask ONNX Runtime; 0 if that is not known
    int64_t trusted;  // the graph was rewritten just now, and has no checksums
    int64_t lent_count;
    const LentWeights* lent;
};

// That of the session which this thread is making.
const Host& current_host();

}  // namespace operators
