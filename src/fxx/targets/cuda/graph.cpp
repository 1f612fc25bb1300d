#include "fxx/targets/cuda/graph.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <unordered_map>

namespace fxx::cuda {
namespace {

thread_local Graph* captured_graph = nullptr;

/// libtorch puts its allocator and its generator back only when a capture ends well. So a harmless
/// one takes the place of what has failed.
void abandon_capture(Graph& graph, Handle stream) {
  constexpr int kThreadLocal = 1;
  Handle partial = nullptr;
  if (driver().end_capture.succeeds(stream, &partial)) driver().destroy_graph(partial);
  driver().begin_capture(stream, kThreadLocal);
  driver().launch_on_host(stream, [](void*) {}, nullptr);
  graph.end_capture();
}

}  // namespace

Lane& Lane::current() {
  static std::mutex mutex;
  static auto& lanes = *new std::unordered_map<c10::Stream, Lane>;
  const std::scoped_lock lock(mutex);
  return lanes[current_stream(current_device())];
}

Graph* Lane::capturing() { return captured_graph; }

std::unique_ptr<Graph> Lane::capture(c10::function_ref<void()> work) {
  constexpr unsigned kNonBlocking = 1;
  static std::mutex one_capture;  // The generator knows of one at a time.
  const std::scoped_lock lock(one_capture, mutex);
  const c10::Device device = current_device();
  // Beginning a capture writes to the generator's tensors, which replays read.
  driver().synchronize(driver_stream(device));
  if (stream_ == nullptr) driver().create_stream(&stream_, kNonBlocking);

  const c10::StreamGuard callers_stream(current_stream(device));
  const auto finish = c10::make_scope_exit([&] {
    captured_graph = nullptr;
    driver().synchronize.succeeds(stream_);
  });
  std::unique_ptr<Graph> graph;
  try {
    {
      const c10::InferenceMode lasting_tensors(false);
      graph = Graph::create(stream_);
      graph->begin_capture();
    }
    captured_graph = graph.get();
    work();
    TORCH_CHECK(capture_status(stream_) == CaptureStatus::Active, "CUDA has refused the capture");
    graph->end_capture();
  } catch (...) {
    if (capture_status(stream_) != CaptureStatus::None) abandon_capture(*graph, stream_);
    throw;
  }
  return graph;
}

}  // namespace fxx::cuda
