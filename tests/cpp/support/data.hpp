#pragma once

#include "checks/samples.hpp"

namespace nybble::test {

using namespace checks;

/// An environment variable.
std::string setting(const char* name, std::string_view otherwise);

Tensor tensor_of(const std::vector<float>& values, DType dtype, Shape shape);
Tensor bytes_of(const std::vector<uint8_t>& bytes, Shape shape);

/// The same contiguous memory, seen another way.
Tensor viewed_as(const Tensor& tensor, DType dtype, Shape shape);
/// Entries [begin, end) of the first axis.
Tensor slice(const Tensor& tensor, int64_t begin, int64_t end);

}  // namespace nybble::test
