// `load` through the shared library, with a path in several scripts.

#include <gtest/gtest.h>

#include <fstream>

#include "nybble/nybble.hpp"

namespace {

namespace fs = std::filesystem;

class Load : public testing::Test {
 protected:
  const fs::path file = u8"модель 模型 🙂.safetensors";

  void SetUp() override {
    std::string header = R"({"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}})";
    header.insert(0, static_cast<char>(header.size()) + std::string(7, '\0'));  // Its length in 8 bytes.
    // In text mode, Windows would join the first two bytes and stop at the third.
    std::ofstream(file, std::ios::binary) << header << "\r\n\x1a";
  }

  void TearDown() override { fs::remove(file); }

  [[nodiscard]] nybble::Tensor loaded(bool mmap) const {
    return std::get<nybble::Tensor>(nybble::load(file, {.mmap = mmap}).at("a"));
  }
};

TEST_F(Load, GivesTheFilesBytesToWriteOn) {
  for (const bool mmap : {false, true}) {
    const nybble::Tensor tensor = loaded(mmap);
    tensor.data<char>()[1] = 'x';
    EXPECT_EQ(std::string_view(tensor.data<char>(), 3), "\rx\x1a");
    EXPECT_EQ(loaded(mmap).data<char>()[1], '\n');
  }
}

TEST_F(Load, NamesAPathInUtf8) {
  try {
    nybble::load(u8"нет/没有 🙂");
    FAIL() << "it loaded";
  } catch (const nybble::Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("нет/没有 🙂: there is no such")) << error.what();
  }
}

}  // namespace
