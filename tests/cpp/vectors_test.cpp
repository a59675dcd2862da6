// Known answers from the peers' own code, in the folder that NYBBLE_TEST_VECTORS names.

#include <cmath>
#include <filesystem>

#include "checkpoint/files/json.hpp"
#include "checkpoint/files/safetensors.hpp"
#include "core/fail.hpp"
#include "ops/parts.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

struct Vector {
  std::string name;
  checkpoint::Safetensors file;

  [[nodiscard]] bool has(const std::string& key) const { return file.tensors.contains(key); }
  [[nodiscard]] bool is(std::string_view kind) const { return name.find(kind) != std::string::npos; }
  Tensor operator[](const std::string& key) const { return file.tensors.at(key).to({}); }
};

void for_each_vector(std::string_view prefix, const std::function<void(const Vector&)>& check) {
  const std::string folder = setting("NYBBLE_TEST_VECTORS", "");
  if (folder.empty()) GTEST_SKIP() << "NYBBLE_TEST_VECTORS is not set";
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().stem().string();
    if (!name.starts_with(prefix) || entry.path().extension() != ".safetensors") continue;
    SCOPED_TRACE(name);
    check({name, checkpoint::read_safetensors(entry.path())});
    ++count;
  }
  EXPECT_GT(count, 0) << "no file starts with " << prefix;
}

template <class Element>
void expect_codes(const Tensor& inputs, const Tensor& codes, uint32_t (*encode)(float)) {
  const std::vector<float> values = values_of(inputs);
  for (int64_t i = 0; i < inputs.numel(); ++i) {
    if (std::isnan(values[i]) && std::is_same_v<Element, E2M1>) continue;  // No agreed result.
    const uint32_t found = encode(values[i]);
    const uint32_t wanted = codes.data<uint8_t>()[i];
    if (std::isnan(Element::decode(found)) && std::isnan(Element::decode(wanted))) continue;
    ASSERT_EQ(found, wanted) << values[i];
  }
}

template <class Element>
void expect_casts(const std::string& type) {
  for_each_vector("cast_" + type, [&](const Vector& v) {
    if (v.name != "cast_" + type) return;
    const Tensor decoded = Tensor::empty(DType::kFloat32, v["decode"].shape());
    for (int code = 0; code < decoded.numel(); ++code) set_value(decoded, code, Element::decode(code));
    EXPECT_TRUE(same(decoded, v["decode"]));

    const bool from_bfloat16 = v.file.metadata.at("source") == "bf16";
    const Tensor every = Tensor::empty(from_bfloat16 ? DType::kBFloat16 : DType::kFloat16, {65536});
    for (int bits = 0; bits < 65536; ++bits) every.data<uint16_t>()[bits] = static_cast<uint16_t>(bits);
    expect_codes<Element>(every, v["encode"], Element::encode);
    expect_codes<Element>(v["f32_input"], v["f32_encode"], Element::encode);
    if constexpr (!std::is_same_v<Element, E2M1> && !std::is_same_v<Element, E8M0>) {
      expect_codes<Element>(every, v["encode_sat"], Element::saturate);
      expect_codes<Element>(v["f32_input"], v["f32_encode_sat"], Element::saturate);
    }
  });
}

TEST(CastVectors, E2M1) { expect_casts<E2M1>("e2m1"); }
TEST(CastVectors, E4M3) { expect_casts<E4M3>("e4m3fn"); }
TEST(CastVectors, E5M2) { expect_casts<E5M2>("e5m2"); }
TEST(CastVectors, E4M3Fnuz) { expect_casts<E4M3Fnuz>("e4m3fnuz"); }
TEST(CastVectors, E5M2Fnuz) { expect_casts<E5M2Fnuz>("e5m2fnuz"); }
TEST(CastVectors, E8M0) { expect_casts<E8M0>("e8m0"); }

class Vectors : public ProductTest {
 protected:
  /// From both forms.
  void expect_decodes(const QuantizedTensor& q, const Tensor& wanted, Match match = Match::kBits) {
    EXPECT_TRUE(same(dequantize(upload(q), wanted.dtype(), context), wanted, match));
    if (q.format == Format::kDynamic8) return;
    EXPECT_TRUE(same(dequantize(packed(q), wanted.dtype(), context), wanted, match)) << "packed";
  }

  void expect_encodes(const Tensor& x, const QuantizedTensor& q, ScaleRule rule = ScaleRule::kAbsmax) {
    const QuantizeOptions options{
        .block_size = q.block_size, .scale_rule = rule, .scale_layout = q.scale_layout};
    EXPECT_TRUE(same(quantize(upload(x), q.format, options, context), q));
  }

  /// The peer's offset is a mean summed in its own order, so the back end is given the stored one.
  void expect_nests(const Tensor& scales, const QuantizedTensor& wanted) {
    QuantizedTensor q = upload(wanted);
    for_each_part(q, [&](std::string_view name, Tensor& part) {
      if (name != "codes" && name != "nested_offset") part = poisoned(part.dtype(), part.shape()).view;
    });
    const Tensor uploaded = upload(scales);
    backend_for(device()).nest_scales(uploaded.data<float>(), view_of(q), {device(), context});
    EXPECT_TRUE(same(q, wanted));
  }
};
NYBBLE_ON_EVERY_DEVICE(Vectors);

QuantizedTensor stored(const Vector& v, Format format, const std::string& codes, const std::string& scales,
                       const std::string& global_scale = "") {
  QuantizedTensor q{.format = format, .shape = v["input"].shape(), .codes = v[codes], .scales = v[scales]};
  if (!global_scale.empty()) q.global_scale = v[global_scale];
  return q;
}

QuantizedTensor bitsandbytes_weight(const Vector& v) {
  QuantizedTensor q = stored(v, parse_format(v.file.metadata.at("quant_type")), "weight", "weight.absmax");
  q.codes = viewed_as(q.codes, DType::kUInt8, {q.codes.nbytes()});
  const Tensor json = v["weight.quant_state.bitsandbytes__" + v.file.metadata.at("quant_type")];
  const auto state =
      checkpoint::parse_object({json.data<char>(), static_cast<size_t>(json.numel())}, v.name, "state");
  q.block_size.cols = state.at("blocksize");
  if (v.has("weight.nested_absmax")) {
    q.nested_scales = v["weight.nested_absmax"];
    q.nested_offset = filled(state.at("nested_offset"), DType::kFloat32, {});
    q.code_book = v["weight.nested_quant_map"];
  }
  return q;
}

float nested_offset(const QuantizedTensor& q) {
  return values_of(q.nested_offset.value_or(Tensor()).to({})).at(0);
}

TEST_P(Vectors, BitsandbytesFourBit) {
  for (const std::string_view prefix : {"bnb_nf4", "bnb_fp4"}) {
    for_each_vector(prefix, [&](const Vector& v) {
      const QuantizedTensor q = bitsandbytes_weight(v);
      expect_decodes(q, v["dequant"]);
      if (!q.nested_scales) return expect_encodes(v["input"], q);
      expect_encodes(v["input"], {.format = q.format,
                                  .shape = q.shape,
                                  .codes = q.codes,
                                  .scales = v["absmax_raw"],
                                  .block_size = q.block_size});
      expect_nests(v["absmax_raw"], q);
      const QuantizedTensor own =
          quantize(upload(v["input"]), q.format, {.block_size = q.block_size, .double_quant = true});
      EXPECT_FLOAT_EQ(nested_offset(own), nested_offset(q));
    });
  }
}

TEST_P(Vectors, BitsandbytesLinear) {
  for_each_vector("bnb_linear4bit", [&](const Vector& v) {
    const Product product{.x = v["x"], .w = bitsandbytes_weight(v), .bias = v["bias"]};
    expect_decodes(product.w, v["dequant"]);
    verify(product);
    // The peer multiplies by the weight as it decodes it, rounded to bfloat16.
    const std::vector<float> y =
        values_of(linear(upload(product.x), packed(product.w), upload(product.bias)).to({}));
    const std::vector<float> wanted = values_of(v["y"]);
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < y.size(); ++i) {
      error = std::hypot(error, y[i] - wanted.at(i));
      norm = std::hypot(norm, wanted[i]);
    }
    EXPECT_LT(error, norm * 0x1p-8);
  });
}

TEST_P(Vectors, BitsandbytesEightBit) {
  for_each_vector("bnb_dynamic8", [&](const Vector& v) {
    QuantizedTensor q = stored(v, Format::kDynamic8, "codes", "absmax");
    q.block_size.cols = std::stoi(v.file.metadata.at("blocksize"));
    q.code_book = v["quant_map"];
    expect_encodes(v["input"], q);
    expect_decodes(q, v["dequant"]);
  });
}

TEST_P(Vectors, Nvfp4OfModelOptimizer) {
  for_each_vector("nvfp4_modelopt", [&](const Vector& v) {
    const QuantizedTensor q = stored(v, Format::kNvfp4, "weight", "weight_scale", "weight_scale_2");
    expect_decodes(q, v["dequant"], Match::kValues);   // It alone decodes -0 as +0.
    if (!v.is("zero")) expect_encodes(v["input"], q);  // It gives zeros NaN scales.
  });
}

TEST_P(Vectors, Nvfp4OfCompressedTensors) {
  for_each_vector("nvfp4_ct", [&](const Vector& v) {
    QuantizedTensor q = stored(v, Format::kNvfp4, "weight_packed", "weight_scale", "weight_global_scale");
    q.global_scale_divides = true;
    expect_decodes(q, v["dequant"]);
  });
}

TEST_P(Vectors, Nvfp4OfTorchao) {
  for_each_vector("nvfp4_torchao", [&](const Vector& v) {
    QuantizedTensor q = stored(v, Format::kNvfp4, "codes", "scales", "global_scale");
    expect_decodes(q, v["dequant"]);
    if (!v.has("scales_swizzled")) return;
    q.scales = v["scales_swizzled"];
    q.scale_layout = ScaleLayout::kSwizzled;
    expect_decodes(q, v["dequant"]);
  });
}

TEST_P(Vectors, MxOfTorchao) {
  for (const auto& [prefix, format] : {std::pair{"mxfp4_torchao", Format::kMxfp4},
                                       {"mxfp8_e4m3_torchao", Format::kMxfp8},
                                       {"mxfp8_e5m2_torchao", Format::kMxfp8E5M2}}) {
    for_each_vector(prefix, [&, format = format](const Vector& v) {
      for (const std::string rule : {"floor", "ceil", "even", "rceil"}) {
        SCOPED_TRACE(rule);
        QuantizedTensor q = stored(v, format, rule + ".codes", rule + ".scales");
        expect_decodes(q, v[rule + ".dequant"]);
        // Under a NaN scale the peer's codes are arbitrary, and ours are zero.
        const int64_t block_bytes = q.codes.numel() / q.scales.numel();
        std::vector<uint8_t> codes(q.codes.data<uint8_t>(), q.codes.data<uint8_t>() + q.codes.numel());
        for (int64_t i = 0; i < q.codes.numel(); ++i) {
          if (q.scales.data<uint8_t>()[i / block_bytes] == E8M0::kNanCode) codes[i] = 0;
        }
        q.codes = bytes_of(codes, q.codes.shape());
        expect_encodes(v["input"], q, parse_scale_rule(rule));
      }
    });
  }
}

TEST_P(Vectors, Mxfp4OfOtherPeers) {
  for_each_vector("mxfp4_ct", [&](const Vector& v) {
    expect_decodes(stored(v, Format::kMxfp4, "weight_packed", "weight_scale"), v["dequant"]);
  });
  for_each_vector("mxfp4_modelopt", [&](const Vector& v) {
    expect_decodes(stored(v, Format::kMxfp4, "codes", "scales"), v["dequant"]);
  });
  for_each_vector("mxfp4_gptoss", [&](const Vector& v) {
    const Tensor dense = v["dequant"];  // [E, K, N]
    const auto [experts, cols, rows] = std::array{dense.shape()[0], dense.shape()[1], dense.shape()[2]};
    const Tensor transposed(dense.data(), dense.dtype(), {experts, rows, cols}, {}, {rows * cols, 1, rows});
    expect_decodes({.format = Format::kMxfp4,
                    .shape = transposed.shape(),
                    .codes = viewed_as(v["blocks"], DType::kUInt8, {experts, rows, cols / 2}),
                    .scales = v["scales"]},
                   transposed.to({}));
  });
}

TEST_P(Vectors, Fp8OfCompressedTensors) {
  for_each_vector("fp8_ct", [&](const Vector& v) {
    QuantizedTensor q = stored(v, Format::kFp8, "weight", "weight_scale");
    q.block_size = v.is("block") ? BlockSize{128, 128}
                                 : BlockSize{v.is("tensor") ? BlockSize::kWhole : 1, BlockSize::kWhole};
    expect_encodes(v["input"], q);
    expect_decodes(q, v["dequant"]);
  });
}

TEST_P(Vectors, SwizzleBothWays) {
  for_each_vector("swizzle", [&](const Vector& v) {
    for (int i = 0; i < 5; ++i) {
      const Tensor plain = v[text("case{}.linear", i)];
      const Tensor swizzled = v[text("case{}.swizzled", i)];
      QuantizedTensor q = random_weight(random, {Format::kMxfp4}, {plain.shape()[0], plain.shape()[1] * 32});
      fill_bytes(q.codes, 0x22);
      q.scales = plain;
      const Tensor values = reference_dequantize(q, DType::kFloat32);
      q.scales = swizzled;
      q.scale_layout = ScaleLayout::kSwizzled;
      expect_decodes(q, values);
      EXPECT_TRUE(same(unpack(packed(q), context), q));
    }
  });
}

}  // namespace
}  // namespace nybble::test
