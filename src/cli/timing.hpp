#pragma once

// How `bench` times work, and says where.

#include <algorithm>
#include <functional>

#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "core/math.hpp"
#include "nybble/info.hpp"

namespace nybble::cli {

/// Of `layers` weights of `bytes` in all: enough that a pass finds none in a cache, as in a large model.
inline int64_t copies_to_outgrow_caches(int64_t bytes, int64_t layers) {
  constexpr int64_t kUncachedBytes = int64_t{288} << 20;
  constexpr int64_t kMostLayers = 4096;
  return lesser(ceil_div(kUncachedBytes, bytes), ceil_div(kMostLayers, layers));
}

inline double seconds_of(const std::function<void()>& work, Device device, const Context& context) {
  synchronize(device, context);
  const Stopwatch stopwatch;
  work();
  synchronize(device, context);
  return stopwatch.seconds();
}

inline double median_seconds(const std::function<void()>& pass, Device device, const Context& context) {
  // A GPU runs several passes in a row, so that waiting for it costs little beside them.
  const int repeats = device.type == DeviceType::kCpu ? 1 : 10;
  const auto passes = [&] {
    for (int i = 0; i < repeats; ++i) pass();
  };
  std::vector<double> times;
  for (const Stopwatch total; times.size() < 3 || total.seconds() < 0.3;)
    times.push_back(seconds_of(passes, device, context) / repeats);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline std::string duration_text(double seconds) {
  return seconds < 1e-3 ? text("{:.1f} us", seconds * 1e6) : text("{:.2f} ms", seconds * 1e3);
}

inline Outcome outcome_on(const DeviceInfo& device, std::string_view title, const Json& results,
                          std::string_view body) {
  return {{{"device", name_of(device.device)}, {"device_name", device.name}, {"results", results}},
          text("{}\non {}: {} ({})\n\n{}", title, name_of(device.device), device.name, device.architecture,
               body)};
}

}  // namespace nybble::cli
