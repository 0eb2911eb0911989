/* Formulas: short lists of steps on float32 arrays of three axes, which broadcast. Part of engine.h.
 *
 * All the steps run on one small block after another, so the values between them never leave the cache. That suits what
 * lies between convolutions: gates, residual sums, Snake, and norms along the last axis. */
#pragma once

typedef enum {
    FORMULA_INPUT, /* the call's input number `first` */
    FORMULA_CONSTANT,
    FORMULA_ADD, FORMULA_SUBTRACT, FORMULA_MULTIPLY, FORMULA_DIVIDE,
    FORMULA_ACTIVATE, FORMULA_SINE,
    FORMULA_MEAN /* along the last axis, which it leaves with a length of 1 */
} FormulaStepKind;

enum { FORMULA_MOST_STEPS = 64 };

typedef struct {
    int kind;
    int first, second; /* the earlier steps that are its operands */
    float constant;
    Activation activation;
} FormulaStep;

/* The last step gives the result, and needs every other. */
typedef struct {
    const FormulaStep* steps;
    int count;
} FormulaDescription;

typedef struct {
    const char* data;
    ptrdiff_t sizes[3], strides[2];
} FormulaInput;

/* Writes the three sizes of the result. Returns 0 if the operands of some step do not broadcast. */
int mp_formula_sizes(const FormulaDescription* description, const FormulaInput* inputs, ptrdiff_t* sizes);

/* y is contiguous, and overlaps no input. */
int mp_formula_forward(const Backend* backend, const FormulaDescription* description, const FormulaInput* inputs,
                       float* y, const Threads* threads);
