// Quantizes a matrix to NVFP4 and multiplies a vector by it, on the last device that nybble finds.

#include <cstdint>
#include <iostream>
#include <nybble/nybble.hpp>
#include <vector>

int main() try {
  constexpr std::int64_t kOut = 64;
  constexpr std::int64_t kIn = 256;
  const std::vector<float> weights(kOut * kIn, 0.75F);
  const std::vector<float> inputs(kIn, 2.0F);

  // A Tensor is a view of memory that its caller owns.
  const nybble::Device device = nybble::devices().back().device;
  const auto w = nybble::Tensor(weights.data(), nybble::DType::kFloat32, {kOut, kIn}).to(device);
  const auto x = nybble::Tensor(inputs.data(), nybble::DType::kFloat32, {1, kIn}).to(device);

  const nybble::PackedWeight packed = nybble::pack(nybble::quantize(w, nybble::Format::kNvfp4));
  const nybble::Tensor y = nybble::linear(x, packed).to(nybble::Device{});
  std::cout << w.nbytes() << " bytes became " << packed.nbytes() << "; y[0] = " << y.data<float>()[0] << '\n';
} catch (const nybble::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
