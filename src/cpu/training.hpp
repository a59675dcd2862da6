#pragma once

// The CPU's side of Training, whose comments say what each must do.

#include "backend/training.hpp"

namespace nybble::cpu {

const Training& training();

void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters, const Call& call);
void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype, const Call& call);
void look_up_rows(const LookUp& problem, const Call& call);
void search_scales(const calibration::ScaleSearch& problem, const Call& call);
void round_with_feedback(const calibration::Feedback& problem, const Call& call);

}  // namespace nybble::cpu
