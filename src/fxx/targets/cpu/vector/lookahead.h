// Fetches the next block of a large elementwise task, a share before each instruction. The
// processor's own prefetcher rests while instructions work on registers, so memory and arithmetic
// would take turns.
#pragma once

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

class Lookahead {
 public:
  void clear() { streams_.clear(); }
  void add(const void* next_block) { streams_.push_back(bytes(next_block)); }
  void spread(int64_t block_bytes, int64_t shares) {
    done_ = 0;
    end_ = block_bytes;
    share_ = round_up(divide_up(block_bytes, shares), kCacheLine);
  }

  void fetch_share() {
    const int64_t end = std::min(done_ + share_, end_);
    for (const std::byte* stream : streams_) {
      for (int64_t at = done_; at < end; at += kCacheLine) fetch(stream + at);
    }
    done_ = end;
  }

 private:
  c10::SmallVector<const std::byte*, 8> streams_;
  int64_t done_ = 0;
  int64_t end_ = 0;
  int64_t share_ = 0;
};

}  // namespace fxx::kernels::CPU_CAPABILITY
