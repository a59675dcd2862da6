#include "cli/selftest.hpp"

#include <cstdlib>

#include "checks/selftest.hpp"
#include "core/fail.hpp"

namespace nybble::cli {

Outcome selftest(const std::vector<DeviceInfo>& devices) {
  Outcome outcome{.json = {{"version", version()}, {"targets", targets()}, {"checks", Json::array()}},
                  .text = text("nybble {} for {}\n", version(), fmt::join(targets(), ", "))};
  for (const DeviceInfo& info : devices) {
    const std::string device = name_of(info.device);
    std::vector<std::vector<std::string>> rows = {{"check", "cases", "result"}};
    std::string faults;
    for (const auto& [subject, cases, fault, hung] : checks::selftest(info, {})) {
      outcome.json["checks"].push_back({{"device", device},
                                        {"name", subject},
                                        {"cases", cases},
                                        {"fault", fault ? Json(*fault) : Json()}});
      rows.push_back({subject, std::to_string(cases), fault ? "FAILED" : "passed"});
      if (fault) faults += text("\n{}: {}\n", subject, *fault);
      // The GPU runtime's own exit handler would wait for the kernel. This one runs first.
      if (hung) std::atexit([] { std::_Exit(EXIT_FAILURE); });
    }
    outcome.is_healthy &= faults.empty();
    outcome.text +=
        text("\n{}: {} ({})\n{}{}", device, info.name, info.architecture, table("<><", rows), faults);
  }
  return outcome;
}

}  // namespace nybble::cli
