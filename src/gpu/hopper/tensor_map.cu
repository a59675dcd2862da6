#include "gpu/hopper/async.hpp"
#include "gpu/platform/cuda/driver.hpp"

namespace nybble::gpu {

CUtensorMap swizzled_tensor_map(const Rows& matrix, int64_t rows, int64_t cols, int box_rows, int box_bytes) {
  const auto size = static_cast<cuuint32_t>(size_of(matrix.dtype));
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = static_cast<cuuint64_t>(matrix.stride) * size;
  const cuuint32_t box[] = {box_bytes / size, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  driver().encode_tensor_map(&map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                             2, matrix.data, extents, &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace nybble::gpu
