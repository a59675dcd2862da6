#include "models/scales.hpp"

#include <algorithm>
#include <cmath>

#include "formats/block_formats.hpp"

namespace nybble::models {

ScaleRule default_scale_rule(Format format) {
  switch (format) {
    case Format::kNvfp4:
    case Format::kNf4:
    case Format::kFp4:
    case Format::kInt4:
      return ScaleRule::kSearch;
    case Format::kMxfp4:
      return ScaleRule::kEven;
    case Format::kMxfp8:
    case Format::kMxfp8E5M2:
      return ScaleRule::kRceil;
    default:
      return ScaleRule::kAbsmax;
  }
}

bool SharedScale::include(std::span<const float> largest) {
  largest_.resize(std::max(largest_.size(), largest.size()));
  for (size_t matrix = 0; matrix < largest.size(); ++matrix) {
    if (!std::isfinite(largest[matrix])) return false;
    largest_[matrix] = std::max(largest_[matrix], largest[matrix]);
  }
  return true;
}

std::vector<float> SharedScale::values(bool divides) const {
  std::vector<float> scales = largest_;
  for (float& scale : scales) scale = Nvfp4::global_for(scale, divides);
  return scales;
}

}  // namespace nybble::models
