# Batch normalisation for Python: the running statistics, and one call's pass forward and back.

@cython.auto_pickle(False)
cdef class RunningStatistics:
    """Running statistics. The arrays change in place, but only with the GIL held, so each use of them is atomic."""

    cdef readonly cnp.ndarray mean, var, batches

    def __cinit__(self, cnp.ndarray mean not None, cnp.ndarray var not None, cnp.ndarray batches not None):
        self.mean, self.var, self.batches = mean, var, batches

    def copies(self):
        """(mean, var, batches) at one instant."""
        cdef cnp.ndarray array
        cdef tuple arrays = (self.mean, self.var, self.batches)
        cdef list copies = [new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array)) for array in arrays]
        for i in range(3):  # NumPy's own copy would release the GIL
            memcpy(data_of(copies[i]), data_of(arrays[i]), cnp.PyArray_NBYTES(arrays[i]))
        return copies


@cython.auto_pickle(False)
cdef class BatchNormPass:
    """One normalisation of an (outer, channels, inner) array: by `running`, or if that is None by the batch."""

    cdef c.NormDescription norm
    cdef c.NormStatistics statistics
    cdef tuple owners
    cdef cnp.ndarray moments

    def __cinit__(self, Backend backend not None, tuple shape not None, double eps, cnp.ndarray weight,
                  cnp.ndarray bias, activation, RunningStatistics running):
        self.owners = weight, bias
        self.norm = c.NormDescription(backend.backend, shape[0], shape[1], shape[2], eps, data_of(weight),
                                      data_of(bias), activation_of(activation))
        cdef cnp.npy_intp[2] moments_shape = [2, self.norm.channels]
        self.moments = new_array(2, moments_shape, cnp.NPY_DOUBLE)
        cdef double* mean = <double*>data_of(self.moments)
        self.statistics = c.NormStatistics(mean, mean + self.norm.channels, running is None)
        if running is not None:
            c.mp_batch_norm_read_running(&self.norm, &self.statistics, data_of(running.mean), data_of(running.var))

    def statistic(self, Size which):
        """A copy of the mean (0) or the variance (1)."""
        return self.moments[which].copy()

    def forward(self, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray copy=None):
        cdef void* source = data_of(x)
        cdef void* target = data_of(y)
        cdef void* kept = data_of(copy)
        cdef c.Threads threads = own_threads(True)
        cdef int status
        with nogil:
            status = c.mp_batch_norm_forward(&self.norm, &self.statistics, source, target, kept, &threads)
        check_status(status, "for batch normalisation")

    def backward(self, cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray dx, cnp.ndarray dweight,
                 cnp.ndarray dbias):
        cdef void* data[5]
        data[:] = [data_of(x), data_of(dy), data_of(dx), data_of(dweight), data_of(dbias)]
        cdef c.Threads threads = own_threads(True)
        cdef int status
        with nogil:
            status = c.mp_batch_norm_backward(&self.norm, &self.statistics, data[0], data[1], data[2], data[3], data[4],
                                              &threads)
        check_status(status, "for batch normalisation")

    def update(self, RunningStatistics running not None, momentum, bint unbiased):
        """Counts this batch into `running`. Without a momentum, all batches weigh the same."""
        cdef int64_t* batches = <int64_t*>data_of(running.batches)
        cdef double weight = 1 / (batches[0] + 1.0) if momentum is None else momentum
        c.mp_batch_norm_update_running(&self.norm, &self.statistics, weight, unbiased, data_of(running.mean),
                                       data_of(running.var))
        batches[0] += 1
