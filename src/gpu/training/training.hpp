#pragma once

// A GPU's side of Training, whose comments say what each must do.

#include "backend/training.hpp"
#include "gpu/runtime.hpp"

namespace nybble::gpu {

const Training& training();

void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
            const Stream& stream);
void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype, const Stream& stream);
void look_up_rows(const LookUp& problem, const Stream& stream);
void input_gradient(const InputGradient& problem, const Stream& stream);
void search_scales(const calibration::ScaleSearch& problem, const Stream& stream);
void round_with_feedback(const calibration::Feedback& problem, const Stream& stream);

}  // namespace nybble::gpu
