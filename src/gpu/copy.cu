#include "gpu/operations.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {
namespace {

struct Axis {
  int64_t length;
  int64_t from_stride;  ///< Bytes, as is the next.
  int64_t to_stride;
};

struct StridedCopy {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kMaxAxes =
      49;  // axes of length 1 are left out, and a tensor has at most 2^48 elements

  const void* from;
  void* to;
  int64_t elements;
  int element_bytes;
  bool aligned;
  int rank = 0;
  std::array<Axis, kMaxAxes> axes{};  ///< Innermost first.

  NYBBLE_DEVICE void operator()() const {
    for (int64_t i = grid_thread_index(); i < elements; i += grid_threads()) {
      int64_t source = 0;
      int64_t target = 0;
      int64_t rest = i;
      for (int a = 0; a < rank; rest /= axes[a++].length) {
        source += rest % axes[a].length * axes[a].from_stride;
        target += rest % axes[a].length * axes[a].to_stride;
      }
      if (aligned && element_bytes == 2) {
        at<uint16_t>(to, target) = at<uint16_t>(from, source);
      } else if (aligned && element_bytes == 4) {
        at<uint32_t>(to, target) = at<uint32_t>(from, source);
      } else {
        for (int b = 0; b < element_bytes; ++b) at<uint8_t>(to, target + b) = at<uint8_t>(from, source + b);
      }
    }
  }
};

}  // namespace

void copy(const Tensor& from, const Tensor& to, const Stream& stream) {
  if (from.is_contiguous() && to.is_contiguous()) {
    return stream.copy(to.data(), from.data(), static_cast<size_t>(from.nbytes()));
  }
  const int64_t size = size_of(from.dtype());
  StridedCopy kernel{from.data(), to.data(), from.numel(), static_cast<int>(size),
                     is_aligned(from.data(), size) && is_aligned(to.data(), size)};
  for (size_t axis = from.shape().size(); axis-- > 0;) {
    if (from.shape()[axis] == 1) continue;
    kernel.axes[kernel.rank++] = {from.shape()[axis], from.strides()[axis] * size, to.strides()[axis] * size};
  }
  launch(kernel, {blocks_to_stride(stream.gpu(), from.numel(), StridedCopy::kThreads)}, stream);
}

}  // namespace nybble::gpu
