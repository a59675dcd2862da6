// One multiply: choose a kernel, give it the activations in the form that it reads, and launch it.

#include <algorithm>
#include <tuple>

#include "core/fail.hpp"
#include "gpu/linear/inputs.hpp"
#include "gpu/linear/rounding.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

/// Unsorted, each visit has blocks of its own, and beyond this those cost more than sorting.
constexpr int64_t kMaxUnsortedVisits = 64;

std::uintptr_t address_of(const Rows& rows) { return reinterpret_cast<std::uintptr_t>(rows.data); }

bool are_aligned(const Rows& rows) {
  return address_of(rows) % 16 == 0 && rows.stride % 8 == 0 && rows.stride <= std::numeric_limits<int>::max();
}

/// The tensor-core kernels read activations in chunks of 16 bytes.
std::shared_ptr<void> align_activations(Problem& p, Reads reads, const Stream& stream) {
  const int64_t cols = p.w.quantized.cols;
  const int64_t stride = round_up(cols, kTileCols);
  const bool pads =
      reads == Reads::kPaddedValues ? stride != cols : reads != Reads::kAlignedValues && cols % 8 != 0;
  if (p.tokens == 1 && p.sources == nullptr) p.x.values.stride = stride;
  if (!pads && are_aligned(p.x.values)) return {};
  std::shared_ptr<void> memory =
      pads ? stream.zeroed_scratch(p.tokens * stride * 2) : stream.scratch(p.tokens * stride * 2);
  copy(Tensor(p.x.values.data, p.x.values.dtype, {p.tokens, cols}, {}, {p.x.values.stride, 1}),
       Tensor(memory.get(), p.x.values.dtype, {p.tokens, cols}, {}, {stride, 1}), stream);
  p.x.values = {memory.get(), p.x.values.dtype, stride};
  return memory;
}

/// The kernel is given `partial`, which is `p` or has its terms as tokens.
void launch_through_memory(const Choice& choice, Problem partial, const Problem& p, const Stream& stream) {
  const int64_t rows = p.w.quantized.rows;
  const int split = choice.kernel.splits_in_clusters ? 1 : p.schedule.split;
  const int launches = launches_for_terms(choice.kernel, p);
  const int64_t launch_sums = split * partial.tokens * rows;
  const std::shared_ptr<void> memory = stream.scratch(launches * launch_sums * size_of(DType::kFloat32));
  auto* parts = static_cast<float*>(memory.get());
  partial.x.scale = {};
  partial.squares = false;
  partial.residual = {};
  partial.writes_parts = true;
  partial.stores_pairs = false;
  for (int i = 0; i < launches; ++i) {
    partial.ending = {.y = {parts + i * launch_sums, DType::kFloat32, rows}};
    choice.kernel.launch(partial, choice.plan, stream);
    for (float& value : partial.nibble_values) value -= round_to(DType::kBFloat16, value);
  }
  sum_splits(p, parts, launches * split, stream);
}

void launch_values(const Choice& choice, Problem& p, const Stream& stream) {
  p.weights_read_once = p.tokens <= p.schedule.tile_tokens;
  if (p.schedule.split > 1 && !choice.kernel.splits_in_clusters)
    return launch_through_memory(choice, p, p, stream);
  choice.kernel.launch(p, choice.plan, stream);
}

void launch_terms(const Choice& choice, const Problem& p, const Stream& stream) {
  Problem stacked = with_terms_as_tokens(choice.kernel, p);
  const std::shared_ptr<void> terms = split_input(p, stacked, stream);
  stacked.weights_read_once = stacked.tokens <= p.schedule.tile_tokens;
  if (!folds_terms(choice.kernel, p)) return launch_through_memory(choice, stacked, p, stream);
  choice.kernel.launch(stacked, choice.plan, stream);
}

Piece piece_of(const PackedView& w, const Ending& ending) {
  return {.w = w, .layout = w.tiles != nullptr ? TileLayout(w.quantized) : TileLayout(), .ending = ending};
}

bool decode_alike(const PackedView& a, const PackedView& b) {
  const auto facts = [](const QuantizedView& q) {
    return std::tuple(q.format, q.block_cols, q.scale_dtype, q.has_zero_points);
  };
  return a.tiles != nullptr && b.tiles != nullptr && facts(a.quantized) == facts(b.quantized);
}

/// A problem with its fusion, from where it is posed to where it is launched.
class Multiply {
 public:
  Multiply(const Linear& linear, const Stream& stream) : p_(problem_of(linear)), stream_(stream) {
    fusion_.joint.rows = static_cast<int>(p_.w.quantized.rows);
    choose_terms(p_, linear.quantized_x);
    attach_fusion();
  }

  /// Needs `can_join`.
  Multiply(const FusedLinear& fused, const Stream& stream, Visiting visiting = Visiting::kNo,
           const Routing& routing = {})
      : p_(problem_of(first_of(fused))), stream_(stream) {
    p_.sources = fused.sources;
    p_.squares = fused.gate == Gate::kRelu2;
    p_.residual = fused.residual;
    fusion_ = {joined(fused), fused.norm, visiting, routing};
    for (const PackedLayer& layer : fused.layers) {
      p_.w.hints.in_bfloat16 = std::max(p_.w.hints.in_bfloat16, layer.w.hints.in_bfloat16);
      p_.w.hints.in_float16 = std::max(p_.w.hints.in_float16, layer.w.hints.in_float16);
      p_.w.hints.fits_bytes &= layer.w.hints.fits_bytes;
    }
    attach_fusion();
  }

  Multiply(const Multiply&) = delete;
  Multiply& operator=(const Multiply&) = delete;

  static bool can_join(const FusedLinear& fused, Visiting visiting = Visiting::kNo) {
    // Odd rows are computed from `x` as it is, for sorted tokens.
    const Fit worst = fused.norm.exists() || visiting != Visiting::kNo ? Fit::kNanRows : Fit::kOddRows;
    const std::span<const PackedLayer> layers = fused.layers;
    const bool is_side_by_side = layers.size() > 1 && pairing_of(fused.gate, layers.size()) == Pairing::kNone;
    if (layers.size() > kMaxPieces || (is_side_by_side && fused.residual.data != nullptr)) return false;
    // Rows that are picked out of `x` are not aligned or padded first.
    if (fused.sources != nullptr && (!are_aligned(fused.x) || layers[0].w.quantized.cols % kTileCols != 0))
      return false;
    return std::ranges::all_of(layers, [&](const PackedLayer& layer) {
      return decode_alike(layer.w, layers[0].w) && layer.w.hints.fit(fused.x.dtype) <= worst &&
             layer.w.quantized.total_rows() <= kMaxTokens / kMaxPieces;
    });
  }

  [[nodiscard]] Request request() const { return {p_, stream_.gpu(), stream_.context().overrides}; }
  [[nodiscard]] bool is_fused_by(const Choice& choice) const { return choice.kernel.fuses(p_); }

  /// For an output or input that had no memory while the problem was planned.
  void write_to(void* y) { p_.ending.y.data = y; }
  void read_from(void* x) { p_.x.values.data = x; }

  /// `backend` decodes quantized activations.
  void launch(const Choice& choice, const Backend* backend = nullptr) {
    const auto& [kernel, plan] = choice;
    if (std::string* chosen = stream_.context().overrides.chosen) *chosen = kernel.name;
    if (kernel.takes_terms == TakesTerms::kNo) {
      p_.terms = {};
      p_.keeps_weights = false;
    }
    if (kernel.takes_x_blocks && p_.x_blocks.exist()) drop_terms_for_x_blocks(p_);
    report_if_slow(p_, kernel, stream_);
    if (!kernel.takes_x_blocks) p_.x_blocks = {};
    p_.schedule = plan.schedule;
    if (kernel.reads == Reads::kCodes) return kernel.launch(p_, plan, stream_);

    const std::shared_ptr<void> decoded = p_.x_blocks.exist()  ? decode_x_blocks(p_, stream_)
                                          : backend != nullptr ? backend->decode_input(p_.x, stream_.call())
                                                               : nullptr;
    if (kernel.reads == Reads::kAnyValues) return launch_values(choice, p_, stream_);
    p_.find_facts(p_.narrow_type());
    for (Piece& piece : std::span(fusion_.joint.pieces).subspan(1, fusion_.joint.count - 1))
      piece.find_facts(p_.narrow_type());
    const std::shared_ptr<void> aligned =
        p_.terms.count > 1 ? nullptr : align_activations(p_, kernel.reads, stream_);
#ifdef NYBBLE_WITH_MMA
    const std::shared_ptr<void> rounded =
        kernel.reads == Reads::kRounded ? round_input(p_, stream_) : nullptr;
#endif
    p_.terms.count > 1 ? launch_terms(choice, p_, stream_) : launch_values(choice, p_, stream_);
    if (p_.w.hints.fit(p_.narrow_type()) == Fit::kOddRows) compute_odd_rows(p_, stream_);
  }

 private:
  static Linear first_of(const FusedLinear& fused) {
    const PackedLayer& layer = fused.layers[0];
    return {layer.w,          fused.tokens, {fused.x}, fused.groups, {layer.bias, layer.bias_dtype, fused.y},
            fused.activations};
  }

  static Joint joined(const FusedLinear& fused) {
    Joint joint{.count = static_cast<int>(fused.layers.size()),
                .pairing = pairing_of(fused.gate, fused.layers.size()),
                .gate = GateFormula::of(fused.gate.value_or(Gate{}))};
    Rows y = fused.y;
    for (int i = 0; i < joint.count; ++i) {
      const PackedLayer& layer = fused.layers[i];
      const auto rows = static_cast<int>(layer.w.quantized.rows);
      joint.pieces.at(i) = piece_of(layer.w, {layer.bias, layer.bias_dtype, y});
      joint.pieces.at(i).index = i;
      if (!joint.is_gated()) {
        joint.first_rows.at(i) = joint.rows = round_up(joint.rows, kPanelRows);
        if (i + 1 < joint.count) y.data = static_cast<uint8_t*>(y.data) + rows * size_of(y.dtype);
      }
      joint.rows += rows;
    }
    if (joint.pairing == Pairing::kHalves && joint.count == 1) joint.up_row = joint.rows / 2;
    return joint;
  }

  void attach_fusion() {
    p_.fusion = &fusion_;
    const Joint& joint = fusion_.joint;
    const auto is_even = [](const Piece& piece) { return piece.w.quantized.rows % 2 == 0; };
    p_.stores_pairs = p_.ending.y.dtype == p_.narrow_type() && p_.has_paired_rows() &&
                      std::ranges::all_of(joint.pieces, is_even) &&
                      (!joint.is_gated() || joint.rows % 4 == 0);
  }

  Problem p_;
  Fusion fusion_;
  const Stream& stream_;
};

}  // namespace

bool Problem::has_paired_rows() const {
  const auto has_pairs = [&](const Rows& rows) {
    return rows.dtype == ending.y.dtype && rows.stride % 2 == 0 && address_of(rows) % 4 == 0 &&
           rows.stride <= std::numeric_limits<int>::max();
  };
  return w.quantized.rows % 2 == 0 && has_pairs(ending.y) &&
         (residual.data == nullptr || has_pairs(residual)) &&
         (x.scale.rows_each == 0 || (x.scale.rows_each == 1 && !x.scale.divides));
}

Problem problem_of(const Linear& linear) {
  const QuantizedView& q = linear.w.quantized;
  if (linear.tokens > kMaxTokens || q.total_rows() > kMaxTokens) {
    fail("on a GPU, `x` and `w` may have up to 2^30 rows, but they have {} and {}; multiply them in pieces",
         linear.tokens, q.total_rows());
  }
  Problem p{
      piece_of(linear.w, linear.ending), {}, linear.tokens, linear.x, linear.activations, {}, linear.groups};
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBits == 4) {
      static constexpr std::array kValues = nibble_values<F>();
      p.nibble_values = kValues;
    }
  });
  return p;
}

void linear(Linear problem, const Backend& backend, const Stream& stream) {
  const std::shared_ptr<void> elements = decode_elements(problem.x, stream);
  Multiply multiply(problem, stream);
  multiply.launch(choose(multiply.request()), &backend);
}

bool try_fused(const FusedLinear& problem, const Stream& stream) {
  if (!Multiply::can_join(problem)) return false;
  Multiply multiply(problem, stream);
  const Choice choice = choose(multiply.request());
  if (!multiply.is_fused_by(choice)) return false;
  multiply.launch(choice);
  return true;
}

bool try_unsorted(const ExpertBlock& block, const Stream& stream) {
  // For two more kernels, and to find each tile's expert.
  constexpr double kSortingCycles = 6 * kLaunchCycles;
  const Routing& routing = block.routing;
  const Rows inner{nullptr, block.x.dtype, block.down.w.quantized.cols};
  const FusedLinear up{
      .layers = {&block.up, 1}, .tokens = routing.tokens, .x = block.x, .gate = block.gate, .y = inner};
  const FusedLinear down{.layers = {&block.down, 1}, .tokens = routing.visits(), .x = inner, .y = block.y};
  if (routing.visits() > kMaxUnsortedVisits || !Multiply::can_join(up, Visiting::kSpreads) ||
      !Multiply::can_join(down, Visiting::kMixes))
    return false;
  Multiply first(up, stream, Visiting::kSpreads, routing);
  Multiply second(down, stream, Visiting::kMixes, routing);

  // Sorted, an expert is read once however many tokens visit it. This takes the router to be even.
  const double unvisited =
      std::pow(greater(1 - real(routing.top_k) / routing.experts, 0.0), real(routing.tokens));
  const double repeats = real(routing.visits()) - routing.experts * (1 - unvisited);
  const double expert_cycles = first.request().memory_cycles() + second.request().memory_cycles();
  if (repeats * expert_cycles > kSortingCycles) return false;

  const std::optional<Choice> first_choice = choose_unsorted(first.request());
  const std::optional<Choice> second_choice = choose_unsorted(second.request());
  if (!first_choice || !second_choice) return false;
  const std::shared_ptr<void> memory = stream.scratch(routing.visits() * inner.stride * size_of(inner.dtype));
  first.write_to(memory.get());
  second.read_from(memory.get());
  first.launch(*first_choice);
  second.launch(*second_choice);
  return true;
}

}  // namespace nybble::gpu
