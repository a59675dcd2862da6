#pragma once

// The host side of each kernel file in this folder. See Training for what they do.

#include "backend/training.hpp"
#include "gpu/runtime.hpp"

namespace nybble::gpu {

const Training& training();

void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
            const Stream& stream);

}  // namespace nybble::gpu
