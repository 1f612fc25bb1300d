#include "fxx/cli/options.h"

#include <algorithm>
#include <array>

namespace fxx::cli {
namespace {

constexpr std::string_view kIntroduction = R"(usage: fxx-run MODEL.pt2 [INPUT]... [OPTION]...

Runs a program that fxx or torch.export saved. Without -o, it prints a line for each output.

inputs:
  FILE                a .npy file for the next input, or a safetensors file for those it names
  NUMBER              an integer for the next input
  1,2,3               a row of integers for the next input, such as token ids
  NAME=FILE           a file for the input NAME, as --info shows it
  NAME=NUMBER         an integer or a row for that input

options:
)";
constexpr std::string_view kStatuses = R"(
exit status:
  0  success                  3  a file cannot be read or written
  1  the program failed       4  the inputs do not fit the program
  2  a wrong command line
)";

int count(std::string_view option, const std::string& text, int most) {
  const int number = parse_number<int>(text).value_or(0);
  if (number < 1 || number > most)
    throw UsageError(std::string(option) + " takes a number from 1 to " + std::to_string(most) +
                     ", not '" + text + "'");
  return number;
}

struct Option {
  std::string_view brief;
  std::string_view name;
  std::string_view operand;
  std::string_view help;
  void (*apply)(Options&, const std::string& operand);
};

template <bool Options::* kFlag>
void set(Options& options, const std::string& /*operand*/) {
  options.*kFlag = true;
}

void add_feed(Options& options, const std::string& feed) {
  const size_t equals = feed.find('=');
  if (equals == std::string::npos)
    throw UsageError("--feed takes INPUT=OUTPUT, not '" + feed + "'");
  if (!options.feeds.emplace(feed.substr(0, equals), feed.substr(equals + 1)).second)
    throw UsageError("'" + feed.substr(0, equals) + "' is fed twice");
}

void add_stop_token(Options& options, const std::string& text) {
  const std::optional<int64_t> token = parse_number<int64_t>(text);
  if (!token) throw UsageError("--stop takes a token id, not '" + text + "'");
  options.stop_tokens.push_back(*token);
}

constexpr int kMostCalls = 10'000'000;

constexpr auto kOptions = std::to_array<Option>({
    {"-o", "--output", "FILE",
     "a .safetensors file for all outputs, a .npy file for each, or NAME=FILE for one",
     [](Options& options, const std::string& file) { options.outputs.push_back(file); }},
    {"-l", "--library", "FILE", "first load a shared library that defines custom operators",
     [](Options& options, const std::string& file) { options.libraries.push_back(file); }},
    {"", "--lower", "", "freeze the weights and lower the program for speed first",
     set<&Options::lower>},
    {"", "--mmap", "", "map the weights, and neither read them first nor verify them",
     set<&Options::mmap>},
    {"-j", "--threads", "N", "use N threads",
     [](Options& options, const std::string& n) { options.threads = count("--threads", n, 1024); }},
    {"", "--feed", "IN=OUT", "give each later call the last output OUT as its input IN", add_feed},
    {"", "--steps", "N", "make N calls in a row, and give the outputs of the last",
     [](Options& options, const std::string& n) {
       options.steps = count("--steps", n, kMostCalls);
     }},
    {"", "--generate", "N", "continue the token ids of the first input with up to N, greedily",
     [](Options& options, const std::string& n) {
       options.new_tokens = count("--generate", n, kMostCalls);
     }},
    {"", "--positions", "NAME", "with --generate, the input that gets the positions of the tokens",
     [](Options& options, const std::string& name) { options.positions = name; }},
    {"", "--stop", "ID", "with --generate, end at this token", add_stop_token},
    {"", "--time", "", "time the calls of one second, on made-up tensors if there is no INPUT",
     set<&Options::time>},
    {"", "--runs", "N", "time N calls instead",
     [](Options& options, const std::string& n) {
       options.runs = count("--runs", n, kMostCalls);
       options.time = true;
     }},
    {"", "--info", "", "print the inputs, outputs and weights, and run nothing",
     set<&Options::info>},
    {"", "--graph", "", "print the graph, and run nothing", set<&Options::graph>},
    {"", "--version", "", "print the version", set<&Options::wants_version>},
    {"-h", "--help", "", "print this text", set<&Options::wants_help>},
});

/// Applies the option at the front of `words`, and says how many words it took.
size_t apply_option(std::span<char* const> words, Options& options) {
  const std::string word = words[0];
  const size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const auto* option = std::ranges::find_if(
      kOptions, [&](const Option& known) { return known.name == name || known.brief == name; });
  if (option == kOptions.end()) throw UsageError("there is no option '" + name + "'");
  const bool is_joined = equals != std::string::npos;
  if (option->operand.empty() && is_joined) throw UsageError(name + " takes no value");
  if (option->operand.empty() || is_joined) {
    option->apply(options, is_joined ? word.substr(equals + 1) : "");
    return 1;
  }
  if (words.size() < 2) throw UsageError(name + " needs a value");
  option->apply(options, words[1]);
  return 2;
}

}  // namespace

Options Options::parse(std::span<char* const> words) {
  Options options;
  std::vector<std::string> operands;
  while (!words.empty()) {
    const std::string_view word = words[0];
    if (word == "--") {
      operands.insert(operands.end(), words.begin() + 1, words.end());
      break;
    }
    const bool is_option = word.starts_with('-') && !parse_number<double>(word);
    if (!is_option) operands.emplace_back(word);
    words = words.subspan(is_option ? apply_option(words, options) : 1);
  }
  if (options.wants_help || options.wants_version) return options;
  if (operands.empty()) throw UsageError("which model should it run?");
  options.model = operands.front();
  options.inputs.assign(operands.begin() + 1, operands.end());
  if ((options.info || options.graph) && (options.time || !options.outputs.empty()))
    throw UsageError("--info and --graph run nothing, so they do not go with --time or --output");
  if (options.steps && options.new_tokens) throw UsageError("--steps does not go with --generate");
  const bool loops = options.steps || options.new_tokens;
  if (!options.feeds.empty() && !loops) throw UsageError("--feed needs --steps or --generate");
  if (options.runs && loops) throw UsageError("--runs does not go with a loop, but --time does");
  if ((!options.positions.empty() || !options.stop_tokens.empty()) && !options.new_tokens)
    throw UsageError("--positions and --stop need --generate");
  return options;
}

std::string Options::help() {
  constexpr size_t kColumn = 22;
  std::string text(kIntroduction);
  for (const Option& option : kOptions) {
    std::string line = "  ";
    if (!option.brief.empty()) line.append(option.brief).append(", ");
    line.append(option.name).append(" ").append(option.operand).resize(kColumn, ' ');
    text.append(line).append(option.help).append("\n");
  }
  return text.append(kStatuses);
}

}  // namespace fxx::cli
