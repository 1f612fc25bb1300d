#include "fxx/cli/operands.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <list>
#include <ranges>
#include <set>

#include "fxx/cli/options.h"
#include "fxx/cli/tensor_files.h"

namespace fxx::cli {
namespace {

const Port* find_port(const std::vector<Port>& ports, std::string_view name) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  return found != ports.end() ? &*found : nullptr;
}

struct Word {
  std::string name;  ///< Empty if it has none.
  std::string rest;
};

/// A path may have `=` in it too. It is taken for one if no port has the name, and it or its
/// folder exists.
Word split(const std::string& word, const std::vector<Port>& ports, bool is_output) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos) return {"", word};
  const std::string name = word.substr(0, equals);
  const std::filesystem::path path = word;
  std::error_code ignored;
  const bool is_path = std::filesystem::exists(is_output ? path.parent_path() : path, ignored);
  return is_path && !find_port(ports, name) ? Word{"", word} : Word{name, word.substr(equals + 1)};
}

std::optional<c10::IValue> parse_literal(const std::string& text) {
  if (const auto integer = parse_number<int64_t>(text)) return *integer;
  if (const auto real = parse_number<double>(text)) return *real;
  if (text == "True" || text == "true") return true;
  if (text == "False" || text == "false") return false;
  return std::nullopt;
}

/// Such as `1,2,3`, or `7,` for a row of one.
std::optional<std::vector<int64_t>> parse_row(std::string_view text) {
  if (text.find(',') == std::string_view::npos) return std::nullopt;
  std::vector<int64_t> row;
  while (!text.empty()) {
    const size_t end = std::min(text.find(','), text.size());
    const std::optional<int64_t> number = parse_number<int64_t>(text.substr(0, end));
    if (!number) return std::nullopt;
    row.push_back(*number);
    text.remove_prefix(std::min(text.find_first_not_of(' ', end + 1), text.size()));
  }
  return row;
}

/// The values that one word gives, each with its name or with none.
std::vector<std::pair<std::string, c10::IValue>> read_word(const Word& word,
                                                           const std::vector<Port>& ports) {
  if (const std::optional<c10::IValue> literal = parse_literal(word.rest))
    return {{word.name, *literal}};
  if (const auto row = parse_row(word.rest)) return {{word.name, *row}};
  const NamedTensors tensors = read_tensors(word.rest);
  // A lone tensor may have any name, so that one program's output can be another's input.
  if (tensors.size() == 1 && (!word.name.empty() || !find_port(ports, tensors[0].first)))
    return {{word.name, tensors[0].second}};
  if (word.name.empty()) return {tensors.begin(), tensors.end()};
  const auto found = std::ranges::find(tensors, word.name, &NamedTensors::value_type::first);
  if (found == tensors.end())
    throw Error(Error::Kind::Input, "'", word.rest, "' has no tensor '", word.name, "'");
  return {*found};
}

/// A safetensors file can hold a number only as a tensor, and a row has no dtype or rank of its
/// own.
c10::IValue for_port(const Port* port, const c10::IValue& value) {
  if (value.isIntList() && port != nullptr && port->kind == Port::Kind::Tensor) {
    const at::Tensor row = at::tensor(value.toIntVector(), at::kLong);
    if (!row.to(port->dtype).to(at::kLong).equal(row))
      throw Error(Error::Kind::Input, "the numbers do not fit ", port->str());
    std::vector<int64_t> sizes(std::max<size_t>(port->sizes.size(), 1), 1);
    sizes.back() = row.numel();
    return row.to(port->dtype).view(sizes);
  }
  const bool is_number = port != nullptr && port->kind != Port::Kind::Tensor && value.isTensor() &&
                         value.toTensor().dim() == 0;
  return is_number ? value.toTensor().item() : value;
}

bool is_storable(const Port& port) {
  return port.kind != Port::Kind::Constant || port.constant.isScalar();
}

at::Tensor as_tensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  return at::scalar_tensor(value.toScalar(), value.toScalar().type());
}

std::string names_of(const std::vector<Port>& ports, const std::vector<size_t>& indices) {
  constexpr size_t kMostShown = 8;
  std::string names;
  for (const size_t i : indices | std::views::take(kMostShown))
    names += (names.empty() ? "" : ", ") + ports[i].name;
  if (indices.size() > kMostShown)
    names += c10::str(", and ", indices.size() - kMostShown, " more");
  return names.empty() ? "none" : names;
}

}  // namespace

NamedValues read_inputs(const std::vector<Port>& ports, const std::vector<std::string>& words) {
  NamedValues inputs;
  Values unnamed;
  for (const std::string& word : words) {
    for (const auto& [name, value] : read_word(split(word, ports, /*is_output=*/false), ports)) {
      if (name.empty()) {
        unnamed.push_back(value);
      } else if (!inputs.emplace(name, for_port(find_port(ports, name), value)).second) {
        throw Error(Error::Kind::Input, "the input '", name, "' is given twice");
      }
    }
  }
  // Constants are passed over, unless there is a value for each.
  const bool fills_all = inputs.empty() && unnamed.size() == ports.size();
  auto value = unnamed.begin();
  for (const Port& port : ports) {
    if (value != unnamed.end() && !inputs.contains(port.name) &&
        (fills_all || port.kind != Port::Kind::Constant))
      inputs.emplace(port.name, for_port(&port, *value++));
  }
  if (value != unnamed.end())
    throw Error(Error::Kind::Input, "there are too many inputs. --info lists those of the program");
  return inputs;
}

NamedValues make_up_inputs(const std::vector<Port>& ports) {
  NamedValues inputs;
  for (const Port& port : ports) {
    if (port.kind != Port::Kind::Tensor) continue;
    std::vector<int64_t> sizes;
    std::ranges::transform(port.sizes, std::back_inserter(sizes), &Port::Size::value);
    const at::Tensor values = c10::isFloatingType(port.dtype) ? at::rand(sizes) : at::ones(sizes);
    inputs.emplace(port.name, values.to(port.dtype));
  }
  return inputs;
}

Outputs::Outputs(const std::vector<Port>& ports, const std::vector<std::string>& words)
    : ports_(ports) {
  std::vector<size_t> all;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (is_storable(ports[i])) all.push_back(i);
  }
  std::set<std::filesystem::path> paths;
  size_t in_order = 0;
  for (const std::string& word : words) {
    const auto [name, rest] = split(word, ports, /*is_output=*/true);
    File& file = files_.emplace_back(rest);
    const bool is_npy = file.path.extension() == ".npy";
    if (!is_npy && file.path.extension() != ".safetensors")
      throw UsageError("the output '" + rest + "' must end in .npy or .safetensors");
    if (!paths.insert(std::filesystem::absolute(file.path).lexically_normal()).second)
      throw UsageError("two outputs go to '" + rest + "'");
    if (!name.empty()) {
      const Port* port = find_port(ports, name);
      if (port == nullptr || !is_storable(*port))
        throw UsageError("there is no output '" + name + "'. There are " + names_of(ports, all));
      file.outputs = {static_cast<size_t>(port - ports.data())};
    } else if (!is_npy) {
      file.outputs = all;
    } else if (in_order++ < all.size()) {
      file.outputs = {all[in_order - 1]};
    }
  }
  if (in_order != 0 && in_order != all.size())
    throw UsageError("give one .npy file for each output (" + names_of(ports, all) +
                     "), a .safetensors file for all, or NAME=FILE for some");
}

void Outputs::write(const Values& results) const {
  std::list<AtomicFile> files;
  for (const auto& [path, outputs] : files_) {
    NamedTensors tensors;
    for (const size_t i : outputs) tensors.emplace_back(ports_[i].name, as_tensor(results[i]));
    AtomicFile& file = files.emplace_back(path);
    if (path.extension() == ".npy") {
      write_npy(tensors[0].first, tensors[0].second, file);
    } else {
      write_safetensors(tensors, file);
    }
    file.flush();
  }
  for (AtomicFile& file : files) file.commit();
}

}  // namespace fxx::cli
