#include "checkpoint/files/python_source.hpp"

#include <algorithm>
#include <cctype>
#include <vector>

#include "checkpoint/files/file.hpp"

namespace nybble::checkpoint {
namespace {

constexpr size_t kLongestName = 255;

bool is_name_character(char character) {
  const auto byte = static_cast<unsigned char>(character);
  return byte >= 0x80 || std::isalnum(byte) != 0 || character == '_' || character == '.';
}

/// Takes the first statement off `code`, and returns its dotted names and keywords. Only an import goes on
/// over several lines in brackets, so a bracket in a string cannot swallow the code after it.
std::vector<std::string_view> take_statement(std::string_view& code) {
  std::vector<std::string_view> words;
  bool goes_on = false;
  while (!code.empty()) {
    if (is_name_character(code[0])) {
      words.emplace_back(code.begin(), std::ranges::find_if_not(code, is_name_character));
      code.remove_prefix(words.back().size());
      continue;
    }
    const char mark = code[0];
    const bool joins_lines = code.starts_with("\\\n") || code.starts_with("\\\r\n");
    code.remove_prefix(mark == '#'   ? std::min(code.find('\n'), code.size())
                       : joins_lines ? code.find('\n') + 1
                                     : 1);
    if (mark == '(' || mark == ')') goes_on = mark == '(' && words.size() == 3 && words[2] == "import";
    if (!goes_on && (mark == '\n' || mark == ';' || mark == ':')) break;
  }
  return words;
}

}  // namespace

std::set<fs::path> files_of_module(std::string_view module, fs::path folder) {
  std::set<fs::path> files;
  if (module.size() > kLongestName) return files;
  if (module.starts_with('.')) module.remove_prefix(1);
  for (; module.starts_with('.'); module.remove_prefix(1)) {
    if (folder.empty()) return files;
    folder = folder.parent_path();
  }
  while (!module.empty()) {
    const std::string_view part = module.substr(0, module.find('.'));
    files.insert(folder / to_path(text("{}.py", part)));
    folder /= to_path(part);
    files.insert(folder / "__init__.py");
    module.remove_prefix(std::min(part.size() + 1, module.size()));
  }
  return files;
}

std::set<fs::path> imported_files(std::string_view code, const fs::path& folder) {
  if (code.starts_with(kByteOrderMark)) code.remove_prefix(kByteOrderMark.size());
  std::set<fs::path> files;
  while (!code.empty()) {
    const std::vector<std::string_view> words = take_statement(code);
    // transformers finds only relative imports in a model's folder.
    if (words.size() < 3 || words[0] != "from" || !words[1].starts_with('.') || words[2] != "import")
      continue;
    files.merge(files_of_module(words[1], folder));
    // An imported name may be a module too.
    for (size_t i = 3; i < words.size(); i += words[i] == "as" ? 2 : 1) {
      files.merge(
          files_of_module(text("{}{}{}", words[1], words[1].ends_with('.') ? "" : ".", words[i]), folder));
    }
  }
  return files;
}

std::set<std::string> quoted_file_names(std::string_view code) {
  constexpr std::string_view kQuotes = "\"'";
  std::set<std::string> names;
  for (size_t open = code.find_first_of(kQuotes); open != std::string_view::npos;) {
    const size_t close = code.find_first_of(kQuotes, open + 1);
    const std::string_view name = code.substr(open + 1, close - open - 1);
    if (name.size() <= kLongestName && name.find('.') != std::string_view::npos &&
        std::ranges::all_of(
            name, [](char each) { return is_name_character(each) || each == '-' || each == '/'; })) {
      names.emplace(name);
    }
    open = close;
  }
  return names;
}

}  // namespace nybble::checkpoint
