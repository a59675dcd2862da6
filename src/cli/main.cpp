// The arguments of the `nybble` command. docs/command.md is its manual.

#include <CLI/CLI.hpp>
#include <charconv>
#include <sstream>

#include "checks/samples.hpp"
#include "cli/bench.hpp"
#include "cli/hub.hpp"
#include "cli/info.hpp"
#include "cli/pytorch.hpp"
#include "cli/report.hpp"
#include "cli/selftest.hpp"
#include "models/scales.hpp"
#include "os/memory.hpp"

namespace nybble::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

constexpr const char* kModelHelp =
    "A model's or a pipeline's folder, a safetensors file, or OWNER/NAME on the Hub";

/// What every subcommand shares.
struct Command {
  CLI::App app{"Makes and multiplies 4- and 8-bit weights.", "nybble"};
  bool json = false;
  Context context;
  std::string device = "auto";
  std::string source;
  std::string folder;
  checkpoint::Destination destination;
  ModelRun model_run;
  std::function<Outcome()> chosen;

  CLI::App& add(const std::string& name, const std::string& description, std::function<Outcome()> run) {
    CLI::App& subcommand = *app.add_subcommand(name, description);
    subcommand.add_flag("--json", json, "Print one JSON object instead of text");
    subcommand.callback([this, run = std::move(run)] { chosen = run; });
    return subcommand;
  }

  void add_threads(CLI::App& subcommand) {
    subcommand.add_option("--threads", context.threads, "Most CPU threads to use [all]")
        ->check(CLI::Range(1, 4096));
  }

  void add_device(CLI::App& subcommand) {
    subcommand.add_option("--device", device, "cpu, cuda, hip:1 and so on [the best one present]");
  }

  static CLI::Option* add_activations(CLI::App& subcommand, Activations& type, const std::string& help) {
    const auto take = [&type](const std::string& name) { type = parse_activations(name); };
    return subcommand.add_option_function<std::string>("--activations", take, help)
        ->check(CLI::IsMember({"exact", "fp8", "int8"}));
  }

  /// Each of these options needs `text`, unless that is null.
  void add_model_run(CLI::App& subcommand, CLI::Option* text = nullptr) {
    for (CLI::Option* option :
         {subcommand
              .add_option("--tokens", model_run.tokens,
                          text != nullptr ? "Most tokens to run the model on [16384 to 65536, by its width]"
                                          : "Most tokens to run the model on [16384]")
              ->check(CLI::Range(512, 1 << 24)),
          subcommand.add_option("--seed", model_run.seed, "For the text that the model writes [0]"),
          subcommand.add_flag("--trust-remote-code", model_run.trust_remote_code,
                              "Run the Python code that comes with the model")}) {
      if (text != nullptr) option->needs(text);
    }
  }

  const ModelRun& complete_model_run() {
    model_run.device = device;
    model_run.threads = context.threads;
    return model_run;
  }

  void add_source_and_destination(CLI::App& subcommand) {
    subcommand.add_option("SRC", source, kModelHelp)->required();
    subcommand.add_option("DST", folder, "The folder to create")->required();
    subcommand.add_flag("--force", destination.overwrite,
                        "Replace the model in DST, and keep its other files");
    subcommand.add_option("--shard-size", destination.shard_bytes, "Most bytes of tensors in one file [5GB]")
        ->transform(CLI::AsSizeValue(true));
    add_threads(subcommand);
  }

  Outcome write(const std::function<checkpoint::Report(const fs::path&, const checkpoint::Progress&)>& work) {
    if (folder.empty()) fail("DST is empty; name the folder to create");
    destination.folder = to_path(folder);
    const fs::path model = local_model(source);
    const Stopwatch stopwatch;
    ProgressBar bar;
    const checkpoint::Report report = work(model, std::ref(bar));
    return describe_written(report, destination.folder, stopwatch.seconds());
  }
};

BlockSize parse_block_size(std::string_view given) {
  if (given.empty()) return {};
  if (given == "tensor") return {BlockSize::kWhole, BlockSize::kWhole};
  if (given == "row") return {1, BlockSize::kWhole};
  const auto length = [&](std::string_view digits) {
    int32_t value = 0;
    if (std::from_chars(digits.begin(), digits.end(), value).ptr != digits.end() || value < 1) {
      fail("--block-size is {:?}; give a length such as 64, row, tensor, or for fp8 128x128", given);
    }
    return value;
  };
  const size_t cross = given.find('x');
  if (cross == std::string_view::npos) return {1, length(given)};
  return {length(given.substr(0, cross)), length(given.substr(cross + 1))};
}

models::FormatRule parse_rule(const std::string& given) {
  const size_t equals = given.rfind('=');
  if (equals == std::string::npos)
    fail("--format-for is {:?}; give PATTERN=FORMAT, such as down_proj=fp8", given);
  return {given.substr(0, equals), parse_format(given.substr(equals + 1))};
}

void add_quantize(Command& command) {
  struct Arguments {
    std::string format;
    std::string scale_rule;
    std::string block_size;
    std::string dialect;
    std::vector<std::string> rules;
    std::optional<std::string> embeddings;
    std::optional<std::string> head;
    CLI::Option* calibrate = nullptr;
    checkpoint::Recipe recipe;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& app = command.add("quantize", "Quantize a model's linear layers", [&command, given] {
    checkpoint::Recipe& recipe = given->recipe;
    recipe.format = parse_format(given->format);
    recipe.options.scale_rule = given->scale_rule.empty() ? models::default_scale_rule(recipe.format)
                                                          : parse_scale_rule(given->scale_rule);
    recipe.options.block_size = parse_block_size(given->block_size);
    for (const std::string& rule : given->rules) recipe.rules.push_back(parse_rule(rule));
    if (given->embeddings) recipe.embeddings = parse_format(*given->embeddings);
    if (given->head) recipe.head = parse_format(*given->head);
    if (!given->dialect.empty()) recipe.dialect = &checkpoint::parse_dialect(given->dialect);
    recipe.device = choose_device(command.device).device;
    if (*given->calibrate) calibrate_with_pytorch(recipe, command.complete_model_run());
    Outcome outcome = command.write([&](const fs::path& model, const checkpoint::Progress& progress) {
      return quantize_model(model, command.destination, recipe, command.context, progress);
    });
    outcome.json.update({{"scale_rule", name_of(recipe.options.scale_rule)},
                         {"calibrated", given->calibrate->count() > 0},
                         {"device", name_of(recipe.device)}});
    return outcome;
  });
  app.add_option("--format", given->format, "nvfp4, mxfp4, mxfp8, nf4, fp4, fp8, int4 or int8")->required();
  app.add_option("--scale-rule", given->scale_rule,
                 "absmax, search, or for MX formats floor, ceil, even, rceil [the most accurate]");
  app.add_option("--block-size,--group-size", given->block_size,
                 "nf4 and fp4: 32 to 4096 [64]. fp8: row, tensor or such as 128x128. int4 and int8: a "
                 "multiple of 32, row or tensor [128 or less; row]");
  app.add_flag("--symmetric,!--asymmetric", given->recipe.options.symmetric,
               "int4 and int8: whether to do without zero points [symmetric]");
  app.add_flag("--double-quant", given->recipe.options.double_quant,
               "nf4 and fp4: store the scales in 8 bits");
  app.add_option(
      "--dialect", given->dialect,
      "compressed-tensors, modelopt, bitsandbytes, gpt-oss, deepseek, gptq or awq [the format's usual one]");
  app.add_option("--skip", given->recipe.skip,
                 "Leave layers as they are, such as layers.0 or 'mlp.*_proj'; may be repeated")
      ->allow_extra_args(false);
  app.add_option("--format-for", given->rules,
                 "Give some layers another format, such as down_proj=fp8; may be repeated")
      ->allow_extra_args(false);
  app.add_option("--embeddings", given->embeddings, "A format for the token embeddings [none]");
  app.add_option("--head", given->head, "A format for the output head [none, or the embeddings' if tied]");
  app.add_option("--component", given->recipe.components,
                 "Which of a pipeline's models to quantize; may be repeated [its transformer or unet]")
      ->allow_extra_args(false);
  given->calibrate =
      app.add_option("--calibrate", command.model_run.text,
                     "Round with knowledge of each layer's inputs, on a text file [the model writes its own]")
          ->expected(0, 1)
          ->excludes("--scale-rule");
  app.add_flag("--activation-scales", given->recipe.activation_scales,
               "nvfp4: also record the scales with which engines round activations to 4 bits")
      ->needs(given->calibrate);
  Command::add_activations(app, given->recipe.activations,
                           "Have engines round activations to this type, token by token [exact]");
  command.add_model_run(app, given->calibrate);
  command.add_device(app);
  command.add_source_and_destination(app);
}

void add_evaluate(Command& command) {
  struct Arguments {
    std::string original;
    int layers = 0;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& app =
      command.add("evaluate", "Compare a model's predictions with its original's", [&command, given] {
        return evaluate(command.source, given->original, command.complete_model_run(), given->layers);
      });
  app.add_option("MODEL", command.source, "A model's folder, or OWNER/NAME on the Hub")->required();
  app.add_option("--original", given->original, "The unquantized model")->required();
  app.add_option("--text", command.model_run.text, "Plain text or JSON Lines [the original writes its own]");
  app.add_option("--layers", given->layers, "Also list so many of the layers that cost most")
      ->check(CLI::Range(1, 1 << 20));
  command.add_model_run(app);
  command.add_device(app);
  command.add_threads(app);
}

void add_convert(Command& command) {
  std::map<std::string, checkpoint::Target> targets = {{"bfloat16", DType::kBFloat16},
                                                       {"float16", DType::kFloat16}};
  for (const checkpoint::Dialect* dialect : checkpoint::kDialects) targets.emplace(dialect->name, dialect);
  std::vector<std::string> names;
  names.reserve(targets.size());
  for (const auto& entry : targets) names.push_back(entry.first);
  const auto name = std::make_shared<std::string>();
  CLI::App& app = command.add(
      "convert", "Rewrite a quantized model in another dialect, or in 16 bits", [&command, targets, name] {
        return command.write([&](const fs::path& model, const checkpoint::Progress& progress) {
          return convert_model(model, command.destination, targets.at(*name), command.context, progress);
        });
      });
  app.add_option("--to", *name, "A dialect, bfloat16 or float16")->required()->check(CLI::IsMember(names));
  command.add_source_and_destination(app);
}

void add_inspect(Command& command) {
  const auto original = std::make_shared<std::string>();
  CLI::App& app =
      command.add("inspect", "List a model's layers and check their health", [&command, original] {
        const fs::path model = local_model(command.source);
        const fs::path unquantized = local_model(*original);
        ProgressBar bar;
        return describe_inspected(
            checkpoint::inspect_model(model, unquantized, command.context, std::ref(bar)));
      });
  app.add_option("MODEL", command.source, kModelHelp)->required();
  app.add_option("--original", *original, "The unquantized model, to measure each layer's error");
  command.add_threads(app);
}

std::vector<DType> parse_operand_types(const std::vector<std::string>& names) {
  std::vector<DType> known(checks::kFloatingTypes.begin(), checks::kFloatingTypes.end());
  known.insert(known.end(), checks::kFloat8Types.begin(), checks::kFloat8Types.end());
  std::vector<std::string_view> known_names;
  for (const DType dtype : known) known_names.push_back(name_of(dtype));
  std::vector<DType> types;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(known_names, name);
    if (found == known_names.end())
      fail("gemm takes no type {:?}; use {}", name, fmt::join(known_names, ", "));
    types.push_back(known[found - known_names.begin()]);
  }
  return types;
}

void add_bench(Command& command) {
  const std::vector<std::string> layouts = {"mk_kn", "mk_nk", "km_kn", "km_nk"};
  struct Arguments {
    std::vector<std::string> layouts;
    std::vector<std::string> formats = {"nvfp4", "mxfp4", "nf4", "fp8"};
    std::vector<int64_t> batches = {1, 16};
    Activations activations = Activations::kExact;
    std::array<int64_t, 3> gemm{};
    std::vector<std::string> a = {"float16"};
    std::vector<std::string> b = {"float8_e4m3fn"};
    std::vector<int> splits = {0};
  };
  const auto given = std::make_shared<Arguments>(Arguments{layouts});
  CLI::App& app =
      command.add("bench", "Quantize and multiply; print size, error and speed", [&command, given] {
        const DeviceInfo device = choose_device(command.device);
        if (given->gemm[0] > 0) {
          return bench(GemmBenchmark{given->gemm, parse_operand_types(given->a),
                                     parse_operand_types(given->b), given->layouts, given->splits, device},
                       command.context);
        }
        Benchmark benchmark{.model = local_model(command.source),
                            .batches = given->batches,
                            .activations = given->activations,
                            .device = device};
        for (const std::string& format : given->formats) benchmark.formats.push_back(parse_format(format));
        return bench(benchmark, command.context);
      });
  const auto add_list = [&](const std::string& name, auto& values, const std::string& description) {
    return app.add_option(name, values, description)->delimiter(',');
  };
  const CLI::Range size(1, 65536);
  CLI::Option* model =
      app.add_option("--model", command.source, "A model whose weights to use [one built-in layer]");
  CLI::Option* format = add_list("--format", given->formats, "Formats to try [nvfp4,mxfp4,nf4,fp8]");
  CLI::Option* batch = add_list("--batch", given->batches, "Rows of activations [1,16]")->check(size);
  CLI::Option* activations =
      Command::add_activations(app, given->activations, "Permit rounding them to this type [exact]");
  CLI::Option* gemm =
      app.add_option("--gemm", given->gemm, "Time gemm instead, on MxNxK such as 16x4096x4096");
  gemm->delimiter('x')->check(size)->excludes(model, format, batch, activations);
  add_list("--a-type", given->a, "Types of a [float16]")->needs(gemm);
  add_list("--b-type", given->b, "Types of b [float8_e4m3fn]")->needs(gemm);
  add_list("--layout", given->layouts, "The axes of a and b, the adjacent one last [all]")
      ->check(CLI::IsMember(layouts))
      ->needs(gemm);
  add_list("--split-k", given->splits, "Parts of K; 0 lets nybble choose [0]")
      ->check(CLI::Range(0, 65536))
      ->needs(gemm);
  command.add_device(app);
  command.add_threads(app);
}

void add_selftest(Command& command) {
  CLI::App& app = command.add("selftest", "Check every kernel on this machine's devices", [&command] {
    return selftest(command.device == "auto" ? devices() : std::vector{choose_device(command.device)});
  });
  app.add_option("--device", command.device, "cpu, cuda, hip:1 and so on [all]");
}

void print_error(const std::string& message, bool json) {
  os::print(stderr, text("nybble: {}\n", message));
  if (json) os::print(stdout, checkpoint::dump({{"error", message}}) + '\n');
}

int run(int argc, char** argv) {
  Command command;
  command.app.set_version_flag("--version", text("nybble {}", version()));
  command.app.allow_windows_style_options(false);  // /models is a path.
  command.app.require_subcommand(0, 1);
  add_quantize(command);
  add_convert(command);
  add_inspect(command);
  add_evaluate(command);
  add_bench(command);
  add_selftest(command);
  command.add("info", "List the targets built in and the devices present", info);
  try {
    const std::vector<std::string> arguments = os::arguments(argc, argv);
    command.app.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 takes them last first.
    if (!command.chosen) {
      os::print(stderr, command.app.help());
      return kBadUsage;
    }
    const Outcome outcome = command.chosen();
    const std::string printed = command.json ? checkpoint::dump(outcome.json, 2) + '\n' : outcome.text;
    if (!os::print(stdout, printed)) fail<Error>("cannot write to standard output");
    return outcome.is_healthy ? 0 : kFailure;
  } catch (const CLI::Success& request) {
    std::ostringstream answer;
    const int status = command.app.exit(request, answer);
    os::print(stdout, answer.str());
    return status;
  } catch (const CLI::ParseError& error) {
    print_error(printable(error.what()) + "; see --help", command.json);
    return kBadUsage;
  } catch (const Error& error) {
    print_error(error.what(), command.json);
  } catch (const std::bad_alloc&) {
    print_error("out of memory", command.json);
  } catch (const std::exception& error) {
    print_error(printable(error.what()), command.json);
  }
  os::obey_interruption();
  return kFailure;
}

}  // namespace
}  // namespace nybble::cli

int main(int argc, char** argv) {
  const nybble::os::MappingGuard guard;
  nybble::os::survive_file_size_limit();
  return nybble::cli::run(argc, argv);
}
