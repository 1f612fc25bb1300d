#include "fxx/ir/refusal.h"

#include <algorithm>
#include <array>
#include <utility>

namespace fxx {
namespace {

struct Explanation {
  Reason reason;
  std::string_view cause;
  std::string_view remedy;
};

constexpr auto kExplanations = std::to_array<Explanation>({
    {Reason::BranchOnData, "this branch depends on the values of a tensor",
     "Write it with torch.cond or torch.where, or use draft_export to keep the branch that the\n"
     "example takes and check it on every call. If it always holds, state it with torch._check."},
    {Reason::NumberFromData, "this needs a Python number that depends on the values of a tensor",
     "Keep it a tensor, or use .item() without int() or float(): its result can be used in\n"
     "arithmetic and passed to tensor operations."},
    {Reason::SizeFromData, "{} needs a size or a number that depends on the values of a tensor",
     "Keep the sizes fixed, by masking with torch.where for example, or do this step outside the\n"
     "exported module."},
    {Reason::NeedsData, "{} needs the data of a tensor, and export runs without data",
     "Use tensor operations, or wrap this code in torch.library.custom_op with register_fake."},
    {Reason::NoShapeRule, "the shapes that {} returns cannot be worked out without data",
     "If it is a custom operator, describe its results with torch.library.register_fake.\n"
     "Otherwise check its arguments, or do this step outside the exported module."},
    {Reason::StrayTensor,
     "this tensor has no data: it stood in for a real one while fxx recorded a graph",
     "It works only in that recording, on that thread. Do not hand it to another thread, read its\n"
     "memory, or keep it in a global cache."},
    {Reason::UnknownOrigin, "this tensor was made where fxx cannot see how",
     "It may come from another thread, DLPack, raw memory, autograd or an earlier export.\n"
     "Compute it with tensor operations on this thread, or pass it in as an input."},
    {Reason::UnsupportedTensor, "{} cannot be exported",
     "Only strided and sparse tensors can. Convert it first, with dequantize() or\n"
     "as_subclass(torch.Tensor); run a lazy module once."},
    {Reason::UnsupportedValue, "{} is neither a tensor, a constant nor a container of those",
     "Use tuples, lists, dicts and plain objects, or register the type with torch.utils._pytree."},
    {Reason::UnsupportedCall, "{} cannot be exported", "Call it outside the exported module."},
    {Reason::HiddenInput, "{} uses a tensor that is not among its arguments",
     "Pass every tensor that it reads to apply()."},
    {Reason::GlobalState, "the model changes {}, which a graph cannot repeat",
     "Change it before or after calling the model."},
    {Reason::ChangingState,
     "the model changes {} in forward, and a later call would compute something else",
     "A graph repeats no Python. Keep such a value in a tensor with register_buffer, or pass it\n"
     "in. If only the first call differs, call the model once before the export."},
    {Reason::ChangingNumber,
     "a random number, a time, an iterator or received data decides what this computes, and a "
     "graph "
     "would keep one value of it",
     "Draw it with torch.rand or its kin, or pass it in as a tensor."},
    {Reason::TooManyOutcomes,
     "Python state that forward changes has {} possible outcomes, such as the items of a list, "
     "which are too many to tell whether a later call would compute something else",
     "Empty the list before the export if it is only a log. Pass a schedule's item in."},
    {Reason::SavedTensorHooks, "a graph would not call these hooks for saved tensors",
     "Set them around the call of the exported module, or export under torch.no_grad()."},
    {Reason::FreshGenerator, "this draws from a torch.Generator that is made anew on every call",
     "Seed it with manual_seed, or keep it as an attribute of the module."},
    {Reason::SharedState, "the model assigns to {}, but another attribute holds the same tensor",
     "Give each attribute its own tensor, or update this one in place."},
    {Reason::ReshapedOuterTensor, "{} changes the shape of a tensor from outside the module",
     "Register the tensor as a buffer, or use the operation that returns a new tensor."},
    {Reason::BackwardHook, "{} has a backward hook, which the exported module would not call",
     "Remove the hook for the export, or register it on a tensor or a parameter."},
    {Reason::FixedDimension, "the model works for only one size of {}",
     "If that is meant, write Dim.STATIC or Dim.AUTO for it. Otherwise avoid len(), int() and\n"
     "range() of this size: x.shape[0] and arithmetic on it stay dynamic."},
    {Reason::NarrowedDimension, "the model decides on a size, so its graph holds only for {}",
     "Write that Dim instead, or use torch.cond to keep both branches."},
    {Reason::UnlikeResults, "{} must agree in structure, rank, dtype and device",
     "Convert or reshape them so that they do. In a loop their sizes must agree too."},
    {Reason::HiddenBySignature, "{} shares a tensor with its caller outside of its signature",
     "Pass it as an argument, return it, or keep it in a buffer. Or leave the module out of\n"
     "preserve_module_call_signature."},
    {Reason::NotFunctional, "{} changes a tensor in a way that has no functional form",
     "Use the operation that returns a new tensor, or work on a clone."},
    {Reason::NotPortable, "{} cannot be written to a .pt2 file",
     "A file holds only operators, tensors, numbers and strings. Export without it, or wrap it in\n"
     "torch.library.custom_op."},

    {Reason::ReadsData, "{} brings the values of a tensor into Python",
     "Keep them in tensors, with torch.where in place of a branch for example, or do this outside\n"
     "the compiled function."},
    {Reason::DecidesOnData, "this decides on a number that comes from the values of a tensor",
     "Such a number may be used in arithmetic, passed to tensor operations, printed and stored.\n"
     "Use torch.where in place of a branch on it, or state what always holds with torch._check."},
    {Reason::ReadsDataDependentSize, "{} needs a size that depends on the values of a tensor",
     "Keep the sizes fixed, by masking with torch.where for example, or do this outside the\n"
     "compiled function."},
    {Reason::UnknownCall, "fxx does not know what {} reads or changes",
     "Call it outside the compiled function and pass the result in. If it only computes tensors\n"
     "from its arguments, put it in a function marked with fxx.allow_in_graph."},
    {Reason::UnknownObject, "{} came from somewhere that fxx cannot check on later calls",
     "Pass it in as an argument, or keep it in an attribute or a global."},
    {Reason::OpaqueObject, "fxx cannot check or repeat the state of {}",
     "Take what you need from it outside the compiled function, and pass that in."},
    {Reason::SpecialTensor, "{} is not an ordinary strided tensor",
     "Convert it first, with to_dense() or dequantize(). A class with a __torch_dispatch__\n"
     "needs a __tensor_flatten__ whose metadata can be copied and compared."},
    {Reason::CannotRebuild, "{} outlives the call, and fxx cannot make it again",
     "Return or store a list, a dict or a plain object in its place."},
    {Reason::UnknownInstruction, "fxx cannot capture {}", "Move it out of the compiled function."},
    {Reason::CaughtOperatorError, "the program goes on after {} failed on its data",
     "Use a variant that reports the failure in a tensor, such as torch.linalg.cholesky_ex."},
    {Reason::CannotUndo, "{} may fail on its data, after an effect that cannot be taken back",
     "Move that effect after it, or out of the compiled function."},
    {Reason::Backward, "fxx cannot tell which gradients this backward pass sets, since {}",
     "Call backward() outside the compiled function. The model's own backward pass still uses\n"
     "the fused kernels."},
    {Reason::OutOfOrder, "{} is shared with code that runs outside the graph, such as a hook",
     "Let only one of the two change it, or pass its value as an argument."},
    {Reason::Finalizer, "this may drop {}, whose death a finalizer or a weak reference would see",
     "Drop it outside the compiled function."},
    {Reason::Contended, "another thread changed {} during the call",
     "Give each thread its own, or hold a lock around the compiled function."},
    {Reason::Initializing, "a lazy layer makes its parameters", "The next call is captured."},
    {Reason::GraphBreak, "the program asks for a graph break",
     "Remove the call of graph_break, or compile without fullgraph=True."},
    {Reason::Stance, "the stance is 'fail_on_recompile', and this call needs a capture: {}",
     "Make such a call before you set the stance, or set 'eager_on_recompile'."},
    {Reason::Disabled, "{} is marked with disable, or is compiled by PyTorch",
     "Call it outside the compiled function, or compile without fullgraph=True."},
    {Reason::ActiveMode, "{} is active, and must see each call as it is made",
     "Call the compiled function outside it."},
    {Reason::TooLong, "the call takes more than {} steps", "Capture the body of its loop instead."},
    {Reason::CacheFull, "the function has been captured {} times, which is the limit",
     "fxx.explain shows what keeps changing. A number or a size may vary freely, unless it bounds\n"
     "a loop, indexes a list or is a key, or dynamic=False is set."},
});

std::string explain(Reason reason, std::string_view subject, const Origin& origin) {
  const Explanation& entry = *std::ranges::find(kExplanations, reason, &Explanation::reason);
  std::string text(entry.cause);
  if (const size_t blank = text.find("{}"); blank != std::string::npos) {
    text.replace(blank, 2, subject);
  }
  if (origin.site) text += "\n  " + origin.user_line();
  return text.append("\n").append(entry.remedy);
}

thread_local RefusalLog* open_log = nullptr;

}  // namespace

Refusal::Refusal(Reason reason, std::string_view subject, const Origin& origin)
    : std::runtime_error(explain(reason, subject, origin)), reason_(reason), subject_(subject) {}

RefusalLog::RefusalLog(std::function<Origin()> locate)
    : locate_(std::move(locate)), outer_(std::exchange(open_log, this)) {}

RefusalLog::~RefusalLog() { open_log = outer_; }

Refusal RefusalLog::note(Reason reason, std::string_view subject) {
  if (open_log == nullptr) return Refusal(reason, subject);
  Refusal refusal(reason, subject, open_log->locate_());
  if (!open_log->first_) open_log->first_ = refusal;
  return refusal;
}

void refuse(Reason reason, std::string_view subject) { throw RefusalLog::note(reason, subject); }

}  // namespace fxx
