#include "fxx/record/control_flow.h"

#include <ATen/ops/stack.h>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool is_true(const c10::IValue& condition) {
  return condition.isTensor() ? condition.toTensor().is_nonzero() : condition.toScalar().toBool();
}

/// A function that has been recorded in line.
struct Inlined {
  Inlined(Recorder& recorder, Body body, const Stack& fakes) {
    Recorder::Subgraph subgraph(recorder);
    for (const c10::IValue& fake : fakes) parameters.push_back(subgraph.parameter(fake));
    results = body(fakes);
    for (const c10::IValue& result : results) outputs.push_back(recorder.argument(result));
    region = subgraph.region();
  }

  std::vector<Node*> parameters;
  Stack results;
  Arguments outputs;
  Region region;
};

/// The inputs after the parameters and the operands are sizes of those operands.
void replace_sizes(Graph& body, size_t parameters, size_t operands) {
  std::vector<Node*> inputs;
  for (Node& node : body.nodes()) {
    if (node.opcode() == Opcode::Placeholder) inputs.push_back(&node);
  }
  for (Node* size : std::span(inputs).subspan(parameters + operands)) {
    const Inserting in_its_place(body, {size});
    if (!size->uses().empty())
      body.replace_uses(
          *size, read_size(body, *size,
                           find_size(*size, std::span(inputs).subspan(parameters, operands))));
    body.erase(*size);
  }
}

/// Moves the functions out of the graph. It gives a node for each, and then their shared operands.
Arguments outline(Recorder& recorder,
                  std::initializer_list<std::pair<std::string_view, const Inlined*>> functions) {
  std::vector<Node*> operands;
  for (const auto& [name, function] : functions)
    function->region.collect_inputs(function->outputs, operands);
  // PyTorch's files take only tensors as operands, so sizes are read from those where they can be.
  std::vector<Node*> passed = operands;
  std::erase_if(passed,
                [&](const Node* node) { return find_size(*node, operands).first != nullptr; });
  std::erase_if(operands, [&](const Node* node) { return std::ranges::count(passed, node) > 0; });
  operands.insert(operands.begin(), passed.begin(), passed.end());
  Arguments args;
  for (const auto& [name, function] : functions) {
    std::vector<Node*> inputs = function->parameters;
    inputs.insert(inputs.end(), operands.begin(), operands.end());
    const std::shared_ptr<Graph> body = function->region.extract(inputs, function->outputs);
    replace_sizes(*body, function->parameters.size(), passed.size());
    Node* node = add_subgraph(recorder.graph(), name, body);
    node->origin = recorder.host().origin();
    args.emplace_back(node);
    function->region.erase(recorder.graph());
  }
  args.emplace_back(Sequence{Sequence::Kind::Tuple, {passed.begin(), passed.end()}});
  return args;
}

Argument tuple_of(Recorder& recorder, const Stack& values) {
  return recorder.argument(c10::ivalue::Tuple::create(values));
}

bool is_int(const c10::IValue& value) { return value.isInt() || value.isSymInt(); }

/// A fake for a value that is like `a` or like `b`. Only a symbol from before the functions may
/// stay.
c10::IValue either(Recorder& recorder, const c10::IValue& a, const c10::IValue& b,
                   std::string_view subject) {
  if (is_int(a) && is_int(b)) return unknown_int(recorder.pool(), {});
  if (!a.isTensor() || !b.isTensor()) {
    if (!same_constant(a, b) || is_symbolic(a)) refuse(Reason::UnlikeResults, subject);
    return a;
  }
  const at::Tensor& x = a.toTensor();
  const at::Tensor& y = b.toTensor();
  if (x.dim() != y.dim() || x.dtype() != y.dtype() || x.device() != y.device())
    refuse(Reason::UnlikeResults, subject);
  Sizes sizes(x.sym_sizes());
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!known(sizes[d].sym_eq(y.sym_sizes()[d])))
      sizes[d] = unknown_int(recorder.pool(), {.low = 0});
  }
  const at::Tensor usual = typical(x);
  const at::Tensor result =
      fresh_strided(x, sizes, strides_like(sizes, usual.sizes(), usual.strides()));
  if (x.requires_grad() || y.requires_grad()) make_differentiable(result);
  return result;
}

Stack either_of(Recorder& recorder, const Stack& a, const Stack& b, std::string_view subject) {
  if (a.size() != b.size()) refuse(Reason::UnlikeResults, subject);
  Stack merged;
  for (size_t i = 0; i < a.size(); ++i) merged.push_back(either(recorder, a[i], b[i], subject));
  return merged;
}

Stack record(Recorder& recorder, Builtin builtin, Arguments args, Stack results) {
  recorder.record_node(builtin, std::move(args), c10::ivalue::Tuple::create(results));
  return results;
}

Stack record_loop(Recorder& recorder, Body condition, Body body, const Stack& carried) {
  constexpr std::string_view kSubject = "what a while_loop is given and what its body returns";
  Argument first = tuple_of(recorder, carried);
  const Inlined test(recorder, condition, either_of(recorder, carried, carried, kSubject));
  const Inlined step(recorder, body, either_of(recorder, carried, carried, kSubject));
  if (test.results.size() != 1) refuse(Reason::UnlikeResults, kSubject);
  const Stack results = either_of(recorder, carried, step.results, kSubject);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].isTensor()) continue;
    for (int64_t d = 0; d < results[i].toTensor().dim(); ++d) {
      if (!known(results[i].toTensor().sym_size(d).sym_eq(carried[i].toTensor().sym_size(d))))
        refuse(Reason::UnlikeResults, kSubject);
    }
  }
  Arguments args =
      outline(recorder, {{"while_loop_cond_graph", &test}, {"while_loop_body_graph", &step}});
  args.insert(args.end() - 1, std::move(first));
  return record(recorder, Builtin::WhileLoop, std::move(args), results);
}

Stack record_map(Recorder& recorder, Body body, const Stack& mapped) {
  Argument whole = tuple_of(recorder, mapped);
  Stack rows;
  for (const c10::IValue& value : mapped) {
    const at::Tensor& tensor = value.toTensor();
    const at::Tensor row =
        fresh_strided(tensor, tensor.sym_sizes().slice(1), Sizes(tensor.sym_strides().slice(1)));
    if (tensor.requires_grad()) make_differentiable(row);
    rows.emplace_back(row);
  }
  const Inlined step(recorder, body, rows);
  Stack results;
  for (const c10::IValue& result : step.results) {
    TORCH_CHECK_TYPE(result.isTensor(), "the function of a map must return tensors");
    Sizes sizes(result.toTensor().sym_sizes());
    sizes.insert(sizes.begin(), mapped.front().toTensor().sym_size(0));
    results.emplace_back(fresh(result.toTensor(), sizes));
    if (result.toTensor().requires_grad()) make_differentiable(results.back().toTensor());
  }
  Arguments args = outline(recorder, {{"body_graph", &step}});
  args.insert(args.end() - 1, std::move(whole));
  return record(recorder, Builtin::Map, std::move(args), results);
}

}  // namespace

Stack cond(const c10::IValue& predicate, Body then, Body otherwise) {
  Recorder* recorder = Recorder::listening();
  const bool is_open =
      predicate.isTensor() || (predicate.isSymBool() && !predicate.toSymBool().maybe_as_bool());
  if (recorder == nullptr || !is_open) return is_true(predicate) ? then({}) : otherwise({});

  Argument choice = recorder->argument(predicate);
  const Inlined yes(*recorder, then, {});
  const Inlined no(*recorder, otherwise, {});
  const Stack results = either_of(*recorder, yes.results, no.results, "the branches of a cond");
  Arguments args = outline(*recorder, {{"true_graph", &yes}, {"false_graph", &no}});
  args.insert(args.begin(), std::move(choice));
  return record(*recorder, Builtin::Cond, std::move(args), results);
}

Stack while_loop(Body condition, Body body, Stack carried) {
  if (Recorder* recorder = Recorder::listening())
    return record_loop(*recorder, condition, body, carried);
  if (!is_true(condition(carried).at(0))) {
    for (c10::IValue& value : carried)
      value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.clone(); });
    return carried;
  }
  do {
    poll_interrupts();  // Neither function need have a step.
    carried = body(carried);
  } while (is_true(condition(carried).at(0)));
  return carried;
}

Stack map_rows(Body body, const Stack& mapped) {
  TORCH_CHECK(!mapped.empty() &&
                  std::ranges::all_of(mapped,
                                      [&](const c10::IValue& value) {
                                        return value.isTensor() && value.toTensor().dim() > 0 &&
                                               expect(value.toTensor().sym_size(0).sym_eq(
                                                   mapped[0].toTensor().sym_size(0)));
                                      }),
              "a map needs tensors that have the same number of rows");
  if (Recorder* recorder = Recorder::listening()) return record_map(*recorder, body, mapped);

  const int64_t count = mapped[0].toTensor().size(0);
  TORCH_CHECK(count > 0, "Leading dimensions of mapped xs cannot be 0.");
  std::vector<std::vector<at::Tensor>> columns;
  for (int64_t i = 0; i < count; ++i) {
    Stack rows;
    for (const c10::IValue& value : mapped) rows.emplace_back(value.toTensor()[i]);
    const Stack results = body(rows);
    columns.resize(results.size());
    for (size_t j = 0; j < results.size(); ++j) columns[j].push_back(results[j].toTensor());
  }
  Stack results;
  for (const std::vector<at::Tensor>& column : columns) results.emplace_back(at::stack(column));
  return results;
}

}  // namespace fxx
