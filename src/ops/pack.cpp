#include <algorithm>

#include "core/fail.hpp"
#include "core/views.hpp"
#include "nybble/ops.hpp"
#include "ops/packing.hpp"

namespace nybble {
namespace {

constexpr int64_t kPartAlignment = 64;

bool tiles_replace(std::string_view part, Format format) {
  return part == "codes" || part == "zero_points" || (part == "scales" && !facts_of(format).scales_sums);
}

/// What back ends see of a packed weight's parts.
QuantizedView sorted_view_of(const QuantizedTensor& q) {
  QuantizedView view = view_of(q);
  view.group_index = nullptr;
  return view;
}

int64_t tile_bytes(const QuantizedTensor& q, Device device) {
  const QuantizedView view = sorted_view_of(q);
  return view.numel() == 0 ? 0 : backend_for(device).tile_bytes(view);
}

/// Points the parts into the memory at `base`, after `tiles` bytes. Returns the bytes used in all.
int64_t place_parts(QuantizedTensor& q, int64_t tiles, uint8_t* base, Device device) {
  int64_t used = tiles;
  for_each_part(q, [&](std::string_view name, Tensor& part) {
    const bool stored = tiles == 0 || !tiles_replace(name, q.format);
    if (stored) used = round_up(used, kPartAlignment);
    part = Tensor(stored && base != nullptr ? base + used : nullptr, part.dtype(), part.shape(), device);
    if (stored) used += part.nbytes();
  });
  return used;
}

/// Copies each part that has memory on both sides.
void copy_parts(const Operation& op, const QuantizedTensor& from, const QuantizedTensor& to) {
  std::vector<const Tensor*> sources;
  for_each_part(from, [&](std::string_view, const Tensor& part) { sources.push_back(&part); });
  auto source = sources.begin();
  for_each_part(to, [&](std::string_view, const Tensor& part) {
    if (part.data() != nullptr && (*source)->data() != nullptr) op.copy(**source, part);
    ++source;
  });
}

Tensor allocate_storage(const Operation& op, QuantizedTensor parts, int64_t tiles) {
  Tensor storage = op.empty(DType::kUInt8, {place_parts(parts, tiles, nullptr, op.call.device)});
  // Gaps and padding are zero, so that equal weights pack to equal bytes.
  if (storage.numel() > 0) op.backend.zero(storage.data(), static_cast<size_t>(storage.numel()), op.call);
  return storage;
}

/// Tiles keep no more bits of a zero point than of a code.
void check_zero_points(const Operation& op, const QuantizedTensor& q) {
  if (!q.zero_points || q.zero_points->numel() == 0 || code_bits(q.format) == 8) return;
  const Tensor zeros = q.zero_points->to({}, op.call.context);
  const int most = *std::max_element(zeros.data<uint8_t>(), zeros.data<uint8_t>() + zeros.numel());
  if (most > 15)
    fail("pack: `q.zero_points` holds {}; give {} zero points from 0 to 15", most, name_of(q.format));
}

/// Gives `q` new codes, with their columns in `order`.
void reorder_codes(const Operation& op, QuantizedTensor& q, const Tensor& order) {
  Tensor codes = op.empty(q.codes.dtype(), q.codes.shape());
  gather_codes(op, q, order, codes);
  q.codes = std::move(codes);
}

}  // namespace

PackedWeight detail::assemble(QuantizedTensor parts, PackHints hints, const Tensor& storage) {
  auto* base = storage.data<uint8_t>();
  const int64_t tiles = tile_bytes(parts, storage.device());
  const int64_t bytes = place_parts(parts, tiles, base, storage.device());
  if (storage.nbytes() != bytes || !storage.is_contiguous() ||
      reinterpret_cast<std::uintptr_t>(base) % kPartAlignment != 0) {
    fail("a packed weight needs {} contiguous bytes aligned to {}, but has {} at {}; pack it again", bytes,
         kPartAlignment, storage.nbytes(), storage.data());
  }
  const PackedView view{sorted_view_of(parts), tiles > 0 ? base : nullptr, hints};
  std::optional<Tensor> order;
  if (parts.group_index)
    order = elements_of(*parts.group_index, 0, {view.quantized.matrices, view.quantized.cols});
  return PackedWeight(
      std::make_shared<const Packing>(Packing{storage, std::move(parts), view, std::move(order)}));
}

Format PackedWeight::format() const { return packing_->parts.format; }
const Shape& PackedWeight::shape() const { return packing_->parts.shape; }
Device PackedWeight::device() const { return packing_->storage.device(); }
int64_t PackedWeight::nbytes() const { return packing_->storage.nbytes(); }

PackedWeight pack(const QuantizedTensor& q, const Context& context) {
  const Operation op("pack", q.codes.device(), context);
  QuantizedTensor parts = dense_parts(op, "q", q);
  if (!facts_of(q.format).multiplies)
    fail("pack: `q` is {}, which cannot be multiplied; use fp8 or mxfp8", name_of(q.format));
  if (q.shape.size() != 2 && q.shape.size() != 3) {
    fail("pack: `q` has shape {}; pass a weight [out, in], or experts [experts, out, in]", q.shape);
  }
  check_zero_points(op, parts);
  if (parts.group_index) {
    const Tensor order = column_order(op, "q.group_index", parts);
    reorder_codes(op, parts, order);
    parts.group_index = elements_of(order, 0, parts.group_index->shape());
  }
  const int64_t tiles = tile_bytes(parts, op.call.device);
  const Tensor storage = allocate_storage(op, parts, tiles);
  const PackHints hints =
      tiles > 0 ? op.backend.pack(sorted_view_of(parts), storage.data<uint8_t>(), op.call) : PackHints{};
  PackedWeight w = detail::assemble(parts, hints, storage);
  copy_parts(op, parts, w.packing().parts);
  op.backend.synchronize(op.call);  // A multiply reads weights without waiting for the kernel before it.
  return w;
}

QuantizedTensor unpack(const PackedWeight& w, const Context& context) {
  const Operation op("unpack", w.device(), context);
  const detail::Packing& packing = w.packing();
  QuantizedTensor q = packing.parts;
  for_each_part(q, [&](std::string_view, Tensor& part) { part = op.empty(part.dtype(), part.shape()); });
  copy_parts(op, packing.parts, q);
  if (packing.view.tiles != nullptr) {
    if (q.scale_layout == ScaleLayout::kSwizzled) {
      op.backend.zero(q.scales.data(), static_cast<size_t>(q.scales.nbytes()), op.call);
    }
    op.backend.unpack(packing.view, sorted_view_of(q), op.call);
  }
  if (packing.order && q.group_index) {
    reorder_codes(op, q, inverted(op, *packing.order));
    q.group_index = elements_of(inverted(op, *packing.order, packing.view.quantized.block_cols), 0,
                                q.group_index->shape());
  }
  return q;
}

}  // namespace nybble
