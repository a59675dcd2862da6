#pragma once

// What fine-tuning and calibration ask of a back end. As in backend.hpp, arguments arrive checked and on the
// call's device.

#include <span>

#include "backend/backend.hpp"
#include "formats/calibration.hpp"
#include "formats/updates.hpp"

namespace nybble {

/// A parameter, its gradient and its optimizer's state. Each is contiguous, and aligned to its element.
struct Trainable {
  void* values = nullptr;
  const void* gradients = nullptr;
  void* codes = nullptr;     ///< A byte for each moment of each element.
  float* scales = nullptr;   ///< One for each moment of each kMomentBlock elements.
  int64_t* steps = nullptr;  ///< How many it has taken. It counts even if there are no elements.
  int64_t numel = 0;
  uint32_t stream = 0;  ///< Of random numbers.
  DType dtype = DType::kFloat32;
};

/// Rows [begin, end) of one matrix of a packed weight.
struct RowRange {
  /// Both ends are multiples of this, or the matrix's end: every back end's tiles are so high.
  static constexpr int kMultiple = 64;

  int64_t matrix = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

/// out[i] = w[index[i]], of a weight with one matrix. The CPU refuses an index that names no row, and a GPU
/// gives NaN.
struct LookUp {
  PackedView w;
  const int64_t* index = nullptr;
  int64_t count = 0;
  void* out = nullptr;  ///< Contiguous.
  DType dtype = DType::kFloat32;
};

/// of_input[i, k] = sum_n of_output[i, n] * w[expert of i, n, k]. Both have one type. `w` may have no rows.
struct InputGradient {
  PackedView w;
  int64_t tokens = 0;
  Groups groups;
  Rows of_output;
  Rows of_input;  ///< Contiguous, and aligned to 16 bytes.
};

class Training {
 public:
  virtual ~Training() = default;

  /// One step of an optimizer. No two parameters overlap.
  virtual void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
                      const Call& call) const = 0;

  /// As Backend::dequantize, for some rows.
  virtual void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype,
                               const Call& call) const = 0;
  virtual void look_up_rows(const LookUp& problem, const Call& call) const = 0;

  /// Only a GPU has it.
  virtual void input_gradient(const InputGradient& problem, const Call& call) const = 0;

  /// Calibrator::choose_scale, for every block.
  virtual void search_scales(const calibration::ScaleSearch& problem, const Call& call) const = 0;
  /// Calibrator::round_panel, for every row and panel.
  virtual void round_with_feedback(const calibration::Feedback& problem, const Call& call) const = 0;
};

}  // namespace nybble
