// Loops over a model. They use only its public members.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fxx/api/ports.h"

namespace fxx {
namespace {

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(Error::Kind::Input, parts...);
}

/// The port of that name, or those inside such a container.
std::vector<size_t> leaves_of(const std::string& name, const std::vector<Port>& ports,
                              std::string_view kind) {
  std::vector<size_t> leaves;
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool is_inside = (ports[i].name + '.').starts_with(name + '.');
    if (is_inside && ports[i].kind != Port::Kind::Constant) leaves.push_back(i);
  }
  require(!leaves.empty(), "there is no ", kind, " '", name, "'. The program has ",
          list_ports(ports));
  return leaves;
}

/// For the text of a dynamic size, what the `given` inputs make it, or else its least value.
std::map<std::string, int64_t> first_sizes(const Model& model, const NamedValues& given) {
  std::map<std::string, int64_t> sizes;
  for (const Dim& dim : model.dims()) sizes[dim.name] = dim.min;
  for (const Port& port : model.inputs()) {
    const auto value = given.find(port.name);
    if (value == given.end() || !value->second.isTensor()) continue;
    const c10::IntArrayRef own = value->second.toTensor().sizes();
    for (size_t d = 0; d < std::min(own.size(), port.sizes.size()); ++d)
      sizes[port.sizes[d].expression] = own[d];
  }
  return sizes;
}

at::Tensor blank(const Port& port, const std::map<std::string, int64_t>& dynamic) {
  std::vector<int64_t> sizes;
  for (const auto& [value, expression] : port.sizes) {
    require(expression.empty() || dynamic.contains(expression), "the input '", port.name,
            "' needs a first value, since its size ", expression, " is not known");
    sizes.push_back(expression.empty() ? value : dynamic.at(expression));
  }
  return at::zeros(sizes, port.dtype);
}

bool holds_ids(const Port& port) {
  return port.kind == Port::Kind::Tensor &&
         c10::isIntegralType(port.dtype, /*includeBool=*/false) &&
         (port.sizes.size() == 1 || port.sizes.size() == 2);
}

/// `rows` in the form that the port takes.
at::Tensor for_port(const Port& port, const at::Tensor& rows) {
  return (port.sizes.size() == 1 ? rows[0] : rows).to(port.dtype).contiguous();
}

/// One token for each of so many rows.
at::Tensor next_tokens(const c10::IValue& output, int64_t rows, const GenerateOptions& options) {
  const at::Tensor& all = output.toTensor();
  const int64_t width = all.is_floating_point() ? all.size(-1) : 1;
  if (all.numel() == 0 || all.numel() % (rows * width) != 0)
    throw Error(Error::Kind::Run, "the first output has the sizes ", all.sizes(),
                ", which are no scores for ", rows, " rows");
  const at::Tensor last = all.reshape({rows, -1, width}).select(1, -1);
  if (!all.is_floating_point()) return last.to(at::kLong);
  return (options.choose ? options.choose(last) : last.argmax(-1)).reshape({rows, 1}).to(at::kLong);
}

}  // namespace

Loop::Loop(Model model, NamedValues first, const Feeds& feeds)
    : inputs(std::move(first)), model_(std::move(model)) {
  for (const auto& [input, output] : feeds) {
    const std::vector<size_t> to = leaves_of(input, model_.inputs(), "input");
    const std::vector<size_t> from = leaves_of(output, model_.outputs(), "output");
    require(to.size() == from.size(), "'", output, "' has ", from.size(),
            " values, and cannot feed the ", to.size(), " of '", input, "'");
    for (size_t i = 0; i < to.size(); ++i) {
      const Port& target = model_.inputs()[to[i]];
      const Port& source = model_.outputs()[from[i]];
      require(target.kind == source.kind && target.dtype == source.dtype &&
                  target.sizes.size() == source.sizes.size(),
              source.str(), " cannot feed ", target.str());
      require(feeds_.emplace(target.name, from[i]).second, "'", target.name, "' is fed twice");
    }
  }
  const std::vector<std::string> written = model_.written();
  const std::map<std::string, int64_t> sizes = first_sizes(model_, inputs);
  for (const Port& port : model_.inputs()) {
    const bool is_carried =
        feeds_.contains(port.name) || std::ranges::count(written, port.name) > 0;
    if (is_carried && port.kind == Port::Kind::Tensor && !inputs.contains(port.name))
      inputs.emplace(port.name, blank(port, sizes));
  }
}

Values Loop::step() {
  Values outputs = model_.run({}, inputs);
  for (const auto& [name, output] : feeds_) inputs.insert_or_assign(name, outputs[output]);
  return outputs;
}

at::Tensor api::generate(const Model& model, const at::Tensor& prompt,
                         const GenerateOptions& options) {
  const std::vector<Port>& ports = model.inputs();
  require(!ports.empty() && holds_ids(ports[0]),
          "the first input must take token ids, but the program takes ", list_ports(ports));
  const std::vector<Port>& outputs = model.outputs();
  require(!outputs.empty() && outputs[0].kind == Port::Kind::Tensor && !outputs[0].sizes.empty(),
          "the first output must have scores or token ids");
  require(prompt.defined() && c10::isIntegralType(prompt.scalar_type(), /*includeBool=*/false) &&
              prompt.numel() > 0 && prompt.dim() >= 1 && prompt.dim() <= std::ssize(ports[0].sizes),
          "the prompt must have one token id or more, for ", ports[0].str());
  const Port* positions =
      options.positions.empty() ? nullptr : &ports[leaves_of(options.positions, ports, "input")[0]];
  require(positions == nullptr || (holds_ids(*positions) && positions != ports.data()), "'",
          options.positions, "' cannot take positions");

  at::Tensor text = prompt.reshape({-1, prompt.size(-1)}).to(at::kLong);
  const int64_t rows = text.size(0);
  const auto show_from = [&](int64_t start, NamedValues& inputs) {
    inputs.insert_or_assign(ports[0].name, for_port(ports[0], text.slice(1, start)));
    if (positions == nullptr) return;
    const at::Tensor counted = at::arange(start, text.size(1)) + options.first_position;
    // One row of positions serves a batch, unless the model has declared more.
    const bool is_shared = positions->sizes[0].value == 1 && positions->sizes[0].expression.empty();
    inputs.insert_or_assign(positions->name,
                            for_port(*positions, counted.expand({is_shared ? 1 : rows, -1})));
  };
  NamedValues first = options.inputs;
  show_from(0, first);
  Loop loop(model, std::move(first), options.feeds);
  const bool has_cache = !options.feeds.empty() || !model.written().empty();
  const at::Tensor stops = at::tensor(options.stop_tokens, at::kLong);
  at::Tensor has_stopped = at::zeros({rows, 1}, at::kBool);
  for (int64_t i = 0; i < options.max_new_tokens && !has_stopped.all().item<bool>(); ++i) {
    const at::Tensor tokens =
        at::where(has_stopped, text.slice(1, -1), next_tokens(loop.step()[0], rows, options));
    has_stopped = at::isin(tokens, stops);
    text = at::cat({text, tokens}, 1);
    if (options.on_tokens) options.on_tokens(tokens.flatten());
    show_from(has_cache ? text.size(1) - 1 : 0, loop.inputs);
  }
  const at::Tensor made = text.slice(1, prompt.size(-1)).contiguous();
  return prompt.dim() == 1 ? made[0] : made;
}

}  // namespace fxx
