#include "checkpoint/dialect.hpp"

#include "checkpoint/files/json.hpp"
#include "checkpoint/roles.hpp"
#include "checkpoint/views.hpp"
#include "core/shape.hpp"

namespace nybble::checkpoint {
namespace {

/// "a.weight" has "a.part" beside it, and a stack called "a.down_proj" has "a.down_proj_part".
std::string name_beside(const Layer& layer, const char* part) {
  const std::string module = module_of(layer.name);
  return module + (module == layer.name ? "_" : ".") + part;
}

}  // namespace

Activations Layer::input_type() const {
  if (inputs.are_unlike_weights) return inputs.type;
  if (!quantizes_inputs() || code_bits(weight.format) != 8) return Activations::kExact;
  return has_integer_codes(weight.format) ? Activations::kInt8 : Activations::kFp8;
}

void Layer::release() const {
  release_pages(weight);
  release_pages(scale_values());
  if (stored_codes) release_pages(*stored_codes);
}

Layer Layer::loaded() const {
  Layer layer = *this;
  if (repack) layer.weight = repack();
  for (const Tensor& part : repacked_from) release_pages(part);
  layer.repack = nullptr;
  layer.repacked_from.clear();
  layer.stored_codes.reset();
  layer.stored_scales.reset();
  return layer;
}

const Scheme& Parts::scheme_of(const std::string& layer, Format format) const {
  return schemes_.of(module_of(layer), format);
}

const Tensor* Parts::find(const std::string& name) const {
  const auto found = tensors().find(name);
  return found == tensors().end() ? nullptr : &found->second;
}

const Tensor& Parts::take(const std::string& name) {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) refuse(name, "is absent, and its layer cannot be decoded without it");
  taken_.push_back(name);
  return *tensor;
}

Tensor Parts::take(const std::string& name, const Tensor& wanted) {
  const Tensor& found = take(name);
  const bool raw_bytes = found.dtype() == DType::kUInt8 && size_of(wanted.dtype()) == 1;
  const bool exponents = found.dtype() == DType::kFloat8E8M0 && wanted.dtype() == DType::kUInt8;
  if ((found.dtype() != wanted.dtype() && !raw_bytes && !exponents) ||
      !same_but_for_ones(found.shape(), wanted.shape())) {
    refuse(name, text("is {} of shape {}, but its layer needs {} of shape {}", name_of(found.dtype()),
                      found.shape(), name_of(wanted.dtype()), wanted.shape()));
  }
  return view_as(found, wanted.dtype(), wanted.shape());
}

void Parts::refuse(const std::string& name, const std::string& cause) { throw Fault{name, cause}; }

const Dialect& parse_dialect(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Dialect* dialect : kDialects) {
    if (dialect->name == name) return *dialect;
    names.push_back(dialect->name);
  }
  fail("`dialect` is {:?}; use one of {}", name, fmt::join(names, ", "));
}

const Dialect& usual_dialect(Format format, std::string_view model_type) {
  if (facts_of(format).element == ElementKind::kFixedBook) return kBitsandbytes;
  return format == Format::kMxfp4 && model_type == "gpt_oss" ? kGptOss : kCompressedTensors;
}

bool takes_input_scale(Format format) {
  // In the other formats, activations find all their scales block by block, as they arrive.
  return facts_of(format).has_global_scale || facts_of(format).blocking == Blocking::kRectangles;
}

std::string input_scale_name(const Layer& layer) {
  return name_beside(layer, layer.weight.global_scale_divides ? "input_global_scale" : "input_scale");
}

std::string input_zero_point_name(const Layer& layer) { return name_beside(layer, "input_zero_point"); }

}  // namespace nybble::checkpoint
