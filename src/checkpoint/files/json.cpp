#include "checkpoint/files/json.hpp"

#include <set>

namespace nybble::checkpoint {
namespace {

/// Reads the text once without building anything, so that what passes is safe to build and to walk.
class Limits final : public Json::json_sax_t {
 public:
  explicit Limits(RepeatedKeys repeated_keys) : repeated_keys_(repeated_keys) {}

  [[nodiscard]] const std::string& fault() const { return fault_; }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(int64_t /*value*/) override { return count(); }
  bool number_unsigned(uint64_t /*value*/) override { return count(); }
  bool number_float(double /*value*/, const std::string& /*source*/) override { return count(); }
  bool string(std::string& /*value*/) override { return count(); }
  bool binary(Json::binary_t& /*value*/) override { return count(); }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    return repeated_keys_ == RepeatedKeys::kLastWins || keys_.back().insert(name).second ||
           refuse(text("has the key {:?} twice", name));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    return refuse(text("is not JSON: {}", printable(message.substr(message.find(']') + 2, 240))));
  }

 private:
  bool refuse(std::string fault) {
    fault_ = std::move(fault);
    return false;
  }

  bool count() {
    return ++values_ <= kMaxJsonValues ||
           refuse(text("has more than the limit of {} values", kMaxJsonValues));
  }

  bool enter() {
    keys_.emplace_back();
    if (keys_.size() > kMaxJsonDepth) return refuse(text("nests deeper than the limit of {}", kMaxJsonDepth));
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  RepeatedKeys repeated_keys_;
  std::vector<std::set<std::string>> keys_;  // Of each open object or array.
  size_t values_ = 0;
  std::string fault_;
};

void check_size(size_t bytes, const fs::path& file, std::string_view subject) {
  if (bytes > kMaxJsonBytes) {
    fail_in(file, "{} has {} bytes, more than the limit of {}", subject, bytes, kMaxJsonBytes);
  }
}

void check_limits(std::string_view source, const fs::path& file, std::string_view subject,
                  RepeatedKeys repeated_keys) {
  check_size(source.size(), file, subject);
  Limits limits(repeated_keys);
  if (!Json::sax_parse(source, &limits)) fail_in(file, "{} {}", subject, limits.fault());
}

Json require_object(Json value, const fs::path& file, std::string_view subject) {
  if (!value.is_object()) fail_in(file, "{} is {}, not a JSON object", subject, excerpt(value));
  return value;
}

// Python writes these bare, as in Mamba's `"time_step_limit": [0.0, Infinity]`. Here they travel as strings
// that open with a NUL.
constexpr std::array<std::string_view, 3> kPythonNumbers = {"NaN", "Infinity", "-Infinity"};

std::string disguised(std::string_view number) { return text(R"("\u0000{}")", number); }

std::string disguise_python_numbers(std::string_view source) {
  std::string result;
  bool in_string = false;
  while (!source.empty() && result.size() <= kMaxJsonBytes) {
    const auto* number =
        std::ranges::find_if(kPythonNumbers, [&](std::string_view name) { return source.starts_with(name); });
    if (!in_string && number != kPythonNumbers.end()) {
      result += disguised(*number);
      source.remove_prefix(number->size());
      continue;
    }
    const std::string_view next = source.substr(0, in_string && source[0] == '\\' ? 2 : 1);
    if (next == "\"") in_string = !in_string;
    result += next;
    source.remove_prefix(next.size());
  }
  return result;
}

Json parse_python_value(std::string_view source, const fs::path& file) {
  check_size(source.size(), file, "it");
  // As Windows PowerShell's `>` writes. transformers cannot read it either.
  if (source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF")) {
    fail_in(file, "it is UTF-16 or UTF-32 text; save it as UTF-8");
  }
  const std::string plain = disguise_python_numbers(source);
  check_limits(plain, file, "it", RepeatedKeys::kLastWins);
  return Json::parse(plain);
}

std::string python_text(const Json& value, int indent) {
  std::string source = dump(value, indent) + '\n';
  for (const std::string_view number : kPythonNumbers) {
    const std::string disguise = disguised(number);
    for (size_t at = 0; (at = source.find(disguise, at)) != std::string::npos;) {
      // Spaces keep the length, and so the time linear.
      source.replace(at, disguise.size(), text("{:>{}}", number, disguise.size()));
    }
  }
  return source;
}

}  // namespace

Json parse_object(std::string_view source, const fs::path& file, std::string_view subject,
                  RepeatedKeys repeated_keys) {
  check_limits(source, file, subject, repeated_keys);
  return require_object(Json::parse(source), file, subject);
}

void parse_members(std::string_view source, const fs::path& file, std::string_view subject,
                   const std::function<void(const std::string&, const Json&)>& take) {
  check_limits(source, file, subject, RepeatedKeys::kRefuse);
  std::string key;
  const auto hand_over = [&](int depth, Json::parse_event_t event, Json& parsed) {
    using Event = Json::parse_event_t;
    if (depth == 0 && event != Event::object_start && event != Event::object_end) {
      fail_in(file, "{} is not a JSON object", subject);
    }
    if (depth != 1 || event == Event::object_start || event == Event::array_start) return true;
    if (event == Event::key) {
      key = string_of(parsed);
      return true;
    }
    take(key, parsed);
    return false;  // The parser then forgets it.
  };
  const Json emptied = Json::parse(source, hand_over);
}

Json parse_python_object(std::string_view source, const fs::path& file) {
  return require_object(parse_python_value(source, file), file, "it");
}

Json read_json_value(const fs::path& file) {
  const os::File opened(file, os::File::Mode::kRead);
  check_size(static_cast<size_t>(opened.version().size), file, "it");
  return parse_python_value(read_start(opened, kMaxJsonBytes), file);
}

Json read_json(const fs::path& file) { return require_object(read_json_value(file), file, "it"); }

void write_json(const fs::path& file, const Json& value) {
  std::string source = python_text(value, 2);
  if (source.size() > kMaxJsonBytes) source = python_text(value, -1);
  constexpr std::string_view kSubject = "nybble could not read it back, because it";
  check_size(source.size(), file.filename(), kSubject);
  check_limits(disguise_python_numbers(source), file.filename(), kSubject, RepeatedKeys::kLastWins);
  write_file(file, source);
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace);
}

std::string excerpt(const Json& value) {
  constexpr size_t kLength = 80;
  const std::string whole = dump(value);
  return whole.size() <= kLength ? whole : whole.substr(0, kLength) + "...";
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string string_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

std::optional<std::vector<int64_t>> sizes_of(const Json& value) {
  if (!value.is_array() || value.size() > kMaxAxes) return {};
  std::vector<int64_t> sizes;
  for (const Json& size : value) {
    if (!size.is_number_integer() || size.get<uint64_t>() > uint64_t{1} << 62) return {};
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

}  // namespace nybble::checkpoint
