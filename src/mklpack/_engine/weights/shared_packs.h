// Packs of live weights, which last for one call. Calls that overlap share them, so that many threads on one model
// do not hold a copy each. Nobody is told when live weights change, so a call first compares a pack with them.
#pragma once

#include "_engine/weights/matrix.h"

// As pack_matrices, in full precision. Each matrix must be given back, even after a failure.
int borrow_packs(Matrix* const* matrices, Size count, Team& team);

// It takes any other matrix too, and frees that.
void give_back_pack(Matrix& matrix);
