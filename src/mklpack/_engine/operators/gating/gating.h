/* The gated linear unit: y = values * sigmoid(gates), each (rows, length). Part of engine.h. */
#pragma once

int mp_gating_forward(const Backend* backend, ptrdiff_t rows, ptrdiff_t length, Rows values, Rows gates, Rows y,
                      const Threads* threads);
