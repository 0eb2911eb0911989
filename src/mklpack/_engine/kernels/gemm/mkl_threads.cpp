#include "_engine/kernels/gemm/mkl_threads.h"

#include <mkl_cblas.h>
#include <mkl_service.h>

#include <cstdlib>

#include "_engine/system/openmp.h"

namespace {

// The least call that enters an OpenMP region, on any processor. The buffer is megabytes that go untouched.
void pack_one_number() {
    const int before = mkl_set_num_threads_local(1);
    const float one = 1;
    if (float* packed = static_cast<float*>(std::malloc(cblas_sgemm_pack_get_size_64(CblasBMatrix, 1, 1, 1)))) {
        cblas_sgemm_pack_64(CblasRowMajor, CblasBMatrix, CblasNoTrans, 1, 1, 1, 1, &one, 1, packed);
        std::free(packed);
    }
    exchange_openmp_threads(exchange_openmp_threads(1));
    mkl_set_num_threads_local(before);
}

}  // namespace

OneThread::OneThread() : before_((meet_openmp_unbound(pack_one_number), mkl_set_num_threads_local(1))) {}
OneThread::~OneThread() { mkl_set_num_threads_local(before_); }

OneOpenMpThread::OneOpenMpThread() : before_(exchange_openmp_threads(1)) {}
OneOpenMpThread::~OneOpenMpThread() { exchange_openmp_threads(before_); }
