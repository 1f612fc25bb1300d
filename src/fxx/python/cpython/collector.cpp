#include "fxx/python/cpython/collector.h"

#include <Python.h>

#include <utility>

namespace fxx {
namespace {

// The GIL guards these.
bool was_on = false;
int pauses = 0;
thread_local int own_pauses = 0;

void resume_unless_paused() {
  if (pauses == 0 && std::exchange(was_on, false)) PyGC_Enable();
}

}  // namespace

CollectorPause::CollectorPause() {
  if (PyGC_Disable() != 0) was_on = true;
  ++pauses;
  ++own_pauses;
}

CollectorPause::~CollectorPause() {
  --pauses;
  --own_pauses;
  resume_unless_paused();
}

void CollectorPause::forget_other_threads() {
  pauses = own_pauses;
  resume_unless_paused();
}

}  // namespace fxx
