#pragma once

// Runs a launcher that is not in the library's table.

#include "checks/product.hpp"
#include "gpu/linear/fp4/operands.hpp"
#include "ops/packing.hpp"

namespace nybble::test {

/// Multiplies `product`, which is on the host, into `y`, which is on the first GPU.
inline void launch_directly(gpu::blackwell::Fp4Launcher launcher, const checks::Product& product,
                            const Tensor& y) {
  const auto upload = [&](QuantizedTensor q) {
    for_each_part(q, [&](std::string_view, Tensor& part) { part = part.to(y.device()); });
    return q;
  };
  const PackedWeight w = pack(upload(product.w));
  const QuantizedTensor x = upload(*product.quantized_x);
  const Tensor bias = product.bias ? product.bias->to(y.device()) : Tensor();
  const QuantizedView codes = view_of(x);
  gpu::Problem problem =
      gpu::problem_of({.w = w.packing().view,
                       .tokens = codes.total_rows(),
                       .x = {.codes = &codes, .scale = codes.global},
                       .ending = {bias.data(), bias.dtype(), {y.data(), y.dtype(), y.shape().back()}}});
  problem.schedule = gpu::blackwell::fp4_schedule(problem);
  const Context context;
  const gpu::Stream stream({y.device(), context});
  gpu::blackwell::multiply(launcher, problem, stream);
  stream.synchronize();
}

/// What is wrong with the product, or what the launch threw.
inline checks::Fault fault_of(gpu::blackwell::Fp4Launcher launcher, const checks::Product& product) {
  const Tensor y = checks::filled(kNan, product.out_dtype, product.out_shape()).to({DeviceType::kCuda});
  try {
    launch_directly(launcher, product, y);
  } catch (const Error& error) {
    return error.what();
  }
  return checks::Expected(product).fault_in(y);
}

}  // namespace nybble::test
