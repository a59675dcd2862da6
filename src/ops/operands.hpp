#pragma once

// Checks on plain tensors, and the copies that turn any view into one that back ends accept.

#include <string_view>

#include "backend/backend.hpp"

namespace nybble {

/// Throws if the device's back end is not built in.
const Backend& backend_for(Device device);

/// Rows, and what keeps them alive if they are a copy.
struct RowTensor {
  Rows rows;
  std::shared_ptr<void> owner;
};

/// One call of an operation. Its name opens every error message.
struct Operation {
  std::string_view name;
  Call call;
  const Backend& backend;

  Operation(std::string_view operation, Device device, const Context& context)
      : name(operation), call{device, context}, backend(backend_for(device)) {}

  [[nodiscard]] Tensor empty(DType dtype, Shape shape) const {
    return Tensor::empty(dtype, std::move(shape), call.device, call.context);
  }

  /// That it has memory, on the call's device.
  void check_present(std::string_view argument, const Tensor& tensor) const;
  void check_floating(std::string_view argument, DType dtype) const;
  void check_input(std::string_view argument, const Tensor& tensor) const;
  void check_output(const Tensor& out, const Shape& shape) const;

  /// `out`, checked, or else a new tensor.
  [[nodiscard]] Tensor result(const std::optional<Tensor>& out, std::optional<DType> out_dtype,
                              DType default_dtype, Shape shape) const;

  /// Contiguous and aligned to its element: `tensor` itself, or a copy.
  [[nodiscard]] Tensor dense(const Tensor& tensor) const;
  /// The same, except that rows may lie apart.
  [[nodiscard]] RowTensor rows(const Tensor& tensor) const;
  /// Does nothing if they are empty or the same view.
  void copy(const Tensor& from, const Tensor& to) const;
};

bool is_dense(const Tensor& tensor);

/// `tensor` as rows of its last axis, if one stride steps through all the others.
std::optional<Rows> as_rows(const Tensor& tensor);

/// Whether the ranges of addresses that the two span meet.
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace nybble
