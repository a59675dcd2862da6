#include "cli/hub.hpp"

#include <algorithm>
#include <cctype>

#include "checkpoint/files/json.hpp"
#include "os/process.hpp"

namespace nybble::cli {
namespace {

bool is_hub_word(std::string_view word) {
  return !word.empty() && word[0] != '.' && word[0] != '-' && std::ranges::all_of(word, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

bool is_hub_name(std::string_view given) {
  const std::string_view name = given.substr(0, given.find('@'));
  const size_t slash = name.find('/');
  return slash != std::string_view::npos && is_hub_word(name.substr(0, slash)) &&
         is_hub_word(name.substr(slash + 1)) && !name.ends_with(".safetensors") &&
         !checkpoint::is_present(to_path(name.substr(0, slash)));
}

}  // namespace

fs::path local_model(const std::string& given) {
  fs::path path = to_path(given);
  if (!is_hub_name(given)) return path;
  const fs::path script = os::own_program().parent_path() / "nybble-download";
  if (!checkpoint::is_present(script)) {
    fail_in(path,
            "there is no such folder, and only the command that pip installs can download a model; "
            "run `hf download` on it first");
  }
  const std::optional<std::string> output = os::output_of(script, given);
  if (!output) fail_in(path, "there is no such folder, and downloading it from the Hub failed");
  const checkpoint::Json answer = checkpoint::parse_object(*output, script, "its output");
  if (answer.contains("folder")) return to_path(checkpoint::string_of(answer["folder"]));
  fail_in(path, "there is no such folder, and the Hub's client says: {}",
          printable(checkpoint::string_of(checkpoint::member(answer, "error"))));
}

}  // namespace nybble::cli
