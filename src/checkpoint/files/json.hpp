#pragma once

// JSON from files that anyone may have written.

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "checkpoint/files/file.hpp"

namespace nybble::checkpoint {

using Json = nlohmann::json;

inline constexpr size_t kMaxJsonBytes = 100'000'000;
inline constexpr size_t kMaxJsonValues = 10'000'000;
inline constexpr size_t kMaxJsonDepth = 64;
inline constexpr size_t kMaxAxes = 32;

enum class RepeatedKeys : uint8_t { kRefuse, kLastWins };

/// An object within the limits above. Errors name `file` and call the text `subject`.
Json parse_object(std::string_view source, const fs::path& file, std::string_view subject,
                  RepeatedKeys repeated_keys = RepeatedKeys::kRefuse);

/// As `parse_object`, for a text that may be too large to hold as a tree: `take` gets each member in turn.
void parse_members(std::string_view source, const fs::path& file, std::string_view subject,
                   const std::function<void(const std::string& key, const Json& value)>& take);

/// An object as Python's `json` module reads and writes it. Its NaN and Infinity survive the round trip.
Json parse_python_object(std::string_view source, const fs::path& file);
Json read_json(const fs::path& file);
/// As `read_json`, but it need not be an object.
Json read_json_value(const fs::path& file);
/// Throws instead of writing what `read_json` would refuse.
void write_json(const fs::path& file, const Json& value);

/// In ASCII, so it is safe to print. On one line unless `indent` is given.
std::string dump(const Json& value, int indent = -1);

/// The start of `dump(value)`, for messages.
std::string excerpt(const Json& value);

/// `object[key]`, or null if there is none or `object` is no object.
const Json& member(const Json& object, const std::string& key);

/// Empty unless `value` is a string.
std::string string_of(const Json& value);

/// Absent unless `value` is an array of at most `kMaxAxes` integers from 0 to 2^62.
std::optional<std::vector<int64_t>> sizes_of(const Json& value);

}  // namespace nybble::checkpoint
