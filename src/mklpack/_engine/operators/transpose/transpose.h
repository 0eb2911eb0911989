/* Exchanges the last two axes of an array, as between channels first and channels last. Part of engine.h. */
#pragma once

/* x is (count, rows, columns) and y is (count, columns, rows), both contiguous. */
int mp_transpose(const Backend* backend, ptrdiff_t count, ptrdiff_t rows, ptrdiff_t columns, const void* x, void* y,
                 const Threads* threads);
