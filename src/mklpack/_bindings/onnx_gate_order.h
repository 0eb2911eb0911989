/* Where each of our gates lies in ONNX's weights. The operators for ONNX Runtime and the importer both read it. */
#pragma once

#include <stddef.h>

static const ptrdiff_t onnx_rnn_gates[] = {0};
static const ptrdiff_t onnx_gru_gates[] = {1, 0, 2};     /* ONNX has z r n for our r z n */
static const ptrdiff_t onnx_lstm_gates[] = {0, 2, 3, 1}; /* i o f g for i f g o */
static const ptrdiff_t onnx_peephole_gates[] = {0, 2, 1}; /* i o f for i f o */
