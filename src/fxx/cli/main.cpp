// fxx-run. It sees the library as any user does, through fxx.h.
#include <ATen/Parallel.h>
#include <ATen/core/Formatting.h>
#include <c10/util/FunctionRef.h>
#include <dlfcn.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <iomanip>
#include <iostream>

#include "fxx/cli/operands.h"
#include "fxx/cli/options.h"

namespace fxx::cli {
namespace {

enum class Status : uint8_t { Success, Failed, Usage, File, Input };

class Stopwatch {
 public:
  /// The milliseconds since the last lap.
  double lap() {
    const Clock::time_point before = std::exchange(start_, Clock::now());
    return std::chrono::duration<double, std::milli>(start_ - before).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

void print_info(const Model& model) {
  for (const Port& port : model.inputs()) std::cout << "input   " << port.str() << '\n';
  for (const Port& port : model.outputs()) std::cout << "output  " << port.str() << '\n';
  for (const auto& [name, min, max] : model.dims()) {
    std::cout << "size    " << name << " from " << min
              << (max != Dim().max ? c10::str(" to ", max) : "") << '\n';
  }
  const NamedTensors state = model.state();
  size_t bytes = 0;
  for (const auto& [name, tensor] : state) bytes += tensor.nbytes();
  std::cout << "state   " << state.size() << " tensors, " << bytes << " bytes\n";
}

void print_output(const std::string& name, const c10::IValue& value) {
  constexpr int64_t kShown = 8;
  if (!value.isTensor() || !value.toTensor().defined()) {
    std::cout << Port{.name = name, .constant = value}.str() << '\n';
    return;
  }
  const at::Tensor flat = value.toTensor().to_dense().flatten();
  Port port{name, Port::Kind::Tensor, flat.scalar_type()};
  for (const int64_t size : value.toTensor().sizes()) port.sizes.push_back({size});
  std::cout << port.str() << " =";
  for (int64_t i = 0; i < std::min(flat.numel(), kShown); ++i) std::cout << ' ' << flat[i].item();
  std::cout << (flat.numel() > kShown ? " ...\n" : "\n");
}

void print_time(std::string_view label, double milliseconds) {
  std::cout << std::left << std::setw(12) << label << std::right << std::setw(12) << std::fixed
            << std::setprecision(4) << milliseconds << " ms\n";
}

/// For the calls after the first.
void print_times(std::vector<double> times) {
  if (times.empty()) return;
  std::ranges::sort(times);
  print_time("fastest", times.front());
  print_time("median", times[times.size() / 2]);
  print_time("slowest", times.back());
  std::cout << times.size() << " calls after the first, " << at::get_num_threads() << " threads\n";
}

void time_more_calls(const Model& model, const NamedValues& inputs, std::optional<int> runs,
                     std::vector<double>& times) {
  constexpr double kBudget = 1000;
  constexpr int kFewest = 5;
  double total = 0;
  Stopwatch watch;
  for (int calls = 0; runs ? calls < *runs : total < kBudget || calls < kFewest; ++calls) {
    model.run({}, inputs);
    total += times.emplace_back(watch.lap());
  }
}

/// The ids of a single row are printed as they come, unless they go to a file.
at::Tensor generate_tokens(const Model& model, NamedValues inputs, const Options& options,
                           c10::function_ref<void()> after_call) {
  const auto prompt = model.inputs().empty() ? inputs.end() : inputs.find(model.inputs()[0].name);
  if (prompt == inputs.end() || !prompt->second.isTensor())
    throw Error(Error::Kind::Input,
                "--generate needs token ids for the first input, such as 1,2,3");
  const at::Tensor ids = inputs.extract(prompt).mapped().toTensor();
  const bool is_printed = options.outputs.empty();
  const bool is_one_row = ids.dim() < 2 || ids.size(0) == 1;
  const char* gap = "";
  const auto on_tokens = [&](const at::Tensor& tokens) {
    if (is_printed && is_one_row)
      std::cout << std::exchange(gap, " ") << tokens.item() << std::flush;
    after_call();
  };
  const at::Tensor made = generate(model, ids,
                                   {.max_new_tokens = options.new_tokens.value_or(0),
                                    .stop_tokens = options.stop_tokens,
                                    .positions = options.positions,
                                    .feeds = options.feeds,
                                    .inputs = std::move(inputs),
                                    .on_tokens = on_tokens});
  for (int64_t row = 0; is_printed && row < (is_one_row ? 1 : made.size(0)); ++row) {
    for (int64_t i = 0; !is_one_row && i < made.size(1); ++i)
      std::cout << (i > 0 ? " " : "") << made[row][i].item();
    std::cout << '\n';
  }
  return made;
}

/// Makes the calls that the options ask for, and notes the milliseconds of each.
Values make_calls(const Model& model, const NamedValues& inputs, const Options& options,
                  std::vector<double>& times) {
  Stopwatch watch;
  const auto lap = [&] { times.push_back(watch.lap()); };
  if (options.new_tokens) return {generate_tokens(model, inputs, options, lap)};
  Values results;
  if (!options.steps) {
    results = model.run({}, inputs);
    lap();
    return results;
  }
  Loop loop(model, inputs, options.feeds);
  for (int i = 0; i < *options.steps; ++i, lap()) results = loop.step();
  return results;
}

/// A library registers its operators as it is loaded, so it stays for good.
void load_library(const std::filesystem::path& file) {
  // It may need all of libtorch, and does not know where that is.
  if (dlopen("libtorch.so", RTLD_LAZY) != nullptr &&
      dlopen(std::filesystem::absolute(file).c_str(), RTLD_LAZY) != nullptr)
    return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started
  throw Error(Error::Kind::File, "cannot load the library: ", dlerror());
}

void run(const Options& options) {
  for (const std::string& file : options.libraries) load_library(file);
  if (options.threads) at::set_num_threads(*options.threads);
  Stopwatch watch;
  Model model = Model::load(options.model, {.mmap = options.mmap});
  const double loading = watch.lap();
  if (options.lower) model = std::move(model).lower();
  const double lowering = watch.lap();
  if (options.info) print_info(model);
  if (options.graph) std::cout << model.graph() << '\n';
  if (options.info || options.graph) return;

  const std::vector<Port> tokens = {{"tokens", Port::Kind::Tensor, at::kLong}};
  const Outputs outputs(options.new_tokens ? tokens : model.outputs(), options.outputs);
  // Nobody wants a file of results for inputs that they have not seen.
  const bool makes_up = options.time && options.inputs.empty() && options.outputs.empty();
  const NamedValues inputs =
      makes_up ? make_up_inputs(model.inputs()) : read_inputs(model.inputs(), options.inputs);
  std::vector<double> times;
  const Values results = make_calls(model, inputs, options, times);
  outputs.write(results);
  if (options.time) {
    print_time("load", loading);
    if (options.lower) print_time("lower", lowering);
    print_time("first call", times.front());
    if (!options.steps && !options.new_tokens) time_more_calls(model, inputs, options.runs, times);
    print_times({times.begin() + 1, times.end()});
  } else if (options.outputs.empty() && !options.new_tokens) {
    for (size_t i = 0; i < results.size(); ++i) print_output(model.outputs()[i].name, results[i]);
  }
}

/// On one line, whatever a file has put into the message.
Status complain(Status status, std::string message) {
  constexpr size_t kLongest = 4000;
  if (message.size() > kLongest) message = message.substr(0, kLongest) + "...";
  std::ranges::replace_if(message, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  std::cerr << "fxx-run: " << message << '\n';
  return status;
}

Status run_command(std::span<char* const> words) {
  try {
    const Options options = Options::parse(words);
    if (options.wants_help) {
      std::cout << Options::help();
    } else if (options.wants_version) {
      std::cout << "fxx-run " << version() << ", for libtorch " << TORCH_VERSION << '\n';
    } else {
      run(options);
    }
    return std::cout.flush() ? Status::Success : complain(Status::File, "cannot print the output");
  } catch (const UsageError& error) {
    return complain(Status::Usage, c10::str(error.what(), " (see fxx-run --help)"));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::File) return complain(Status::File, error.what());
    return complain(error.kind() == Error::Kind::Input ? Status::Input : Status::Failed,
                    error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return complain(Status::File, c10::str("cannot write '", error.path1().string(),
                                           "': ", error.code().message()));
  } catch (const c10::Error& error) {
    return complain(Status::Failed, error.msg());
  } catch (const std::exception& error) {
    return complain(Status::Failed, error.what());
  }
}

}  // namespace
}  // namespace fxx::cli

int main(int count, char** words) {
  // A write beyond a quota is then an error with a message, and not the end of the process.
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(fxx::cli::run_command({words + std::min(count, 1), words + count}));
}
