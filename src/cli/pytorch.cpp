#include "cli/pytorch.hpp"

#include <algorithm>

#include "cli/hub.hpp"
#include "cli/info.hpp"
#include "formats/block_formats.hpp"

namespace nybble::cli {
namespace {

/// The script, once it is known that it and the text exist.
fs::path find_script(std::string_view wanted_by, const ModelRun& run) {
  fs::path script = os::own_program().parent_path() / "nybble-torch";
  if (!checkpoint::is_present(script)) {
    fail(
        "{} runs the model in PyTorch; use the command that `pip install '.[models]'` installs from a "
        "checkout",
        wanted_by);
  }
  const fs::path file = to_path(run.text);
  if (!file.empty() && !checkpoint::is_present(file)) fail_in(file, "there is no such text file");
  return script;
}

/// python/nybble/_command.py reads the request, and writes the answer.
Json ask(const fs::path& script, const ModelRun& run, Json request) {
  request.update({{"text", run.text.empty() ? Json() : Json(run.text)},
                  {"tokens", run.tokens ? Json(*run.tokens) : Json()},
                  {"seed", run.seed},
                  {"trust_remote_code", run.trust_remote_code},
                  {"device", run.device == "auto" ? run.device : name_of(choose_device(run.device).device)},
                  {"threads", run.threads}});
  const std::optional<std::string> output = os::output_of(script, checkpoint::dump(request));
  if (!output) fail<Error>("PyTorch stopped before it had finished");
  Json answer = checkpoint::parse_object(*output, script, "its output");
  if (answer.contains("error")) fail<Error>("{}", printable(checkpoint::string_of(answer["error"])));
  return answer;
}

/// As the keyword arguments of Python's `quantize`.
Json options_json(const QuantizeOptions& options) {
  return {{"block_size", {options.block_size.rows, options.block_size.cols}},
          {"global_scale_divides", options.global_scale_divides},
          {"double_quant", options.double_quant},
          {"symmetric", options.symmetric}};
}

}  // namespace

void calibrate_with_pytorch(checkpoint::Recipe& recipe, const ModelRun& run) {
  std::vector formats{recipe.format};
  for (const models::FormatRule& rule : recipe.rules) formats.push_back(rule.format);
  if (std::ranges::none_of(formats, [](Format each) { return code_bits(each) == 4; }))
    fail("--calibrate is for formats of 4 bits; {} loses little, so leave it out", name_of(recipe.format));
  if (recipe.activation_scales &&
      std::ranges::none_of(formats, [](Format each) { return facts_of(each).has_global_scale; }))
    fail("--activation-scales is for nvfp4, and {} has no use for them; leave it out",
         name_of(recipe.format));
  recipe.calibrate = [script = find_script("--calibrate", run), run,
                      &recipe](const checkpoint::CalibrationOrder& order) {
    Json encodings = Json::object();
    for (const auto& [format, options] : order.options) encodings[name_of(format)] = options_json(options);
    // A large mixture of experts has more layers than an argument can name, so the result's file brings them.
    Json layers = Json::object();
    for (const auto& [name, format] : order.layers) layers[name] = name_of(format);
    checkpoint::write_json(order.result, layers);
    ask(script, run,
        {{"command", "calibrate"},
         {"model", to_text(order.source)},
         {"file", to_text(order.result)},
         {"options", encodings},
         {"scale_dtype", name_of(order.scale_dtype)},
         {"activation_scales", recipe.activation_scales}});
  };
}

Outcome evaluate(const std::string& model, const std::string& original, const ModelRun& run, int layers) {
  const fs::path script = find_script("evaluate", run);
  const os::DeferredInterruptions interruptions;  // So that the script is stopped too.
  Outcome outcome;
  const Json& found = outcome.json = ask(script, run,
                                         {{"command", "evaluate"},
                                          {"model", to_text(local_model(model))},
                                          {"original", to_text(local_model(original))},
                                          {"layers", layers}});
  const auto row = [&](std::string label, const std::string& key, double unit, int digits) {
    return std::vector{std::move(label), text("{:.{}f}", unit * found[key].get<double>(), digits),
                       text("+- {:.{}f}", unit * found[key + "_error"].get<double>(), digits)};
  };
  outcome.text =
      table("<><", {row("KL from the original, in millinats", "kl", 1000, 1),
                    row("same top token, %", "top1", 100, 1), row("perplexity", "perplexity", 1, 2),
                    row("the original's perplexity", "original_perplexity", 1, 2)});
  outcome.text += text("on {} tokens of {}\n", found["tokens"].get<int64_t>(),
                       run.text.empty() ? "text that the original wrote" : printable(run.text));
  if (layers == 0) return outcome;
  std::vector<std::vector<std::string>> rows = {{"pattern for --skip or --format-for", "millinats", "size"}};
  for (const Json& layer : found["layers"]) {
    rows.push_back({printable(checkpoint::string_of(layer["pattern"])),
                    text("{:.1f}", 1000 * layer["kl"].get<double>()),
                    size_text(layer["bytes"].get<int64_t>())});
  }
  outcome.text += '\n' + table("<>>", rows);
  return outcome;
}

}  // namespace nybble::cli
