// What the engine needs of a back end: a queue that moves blocks between memory and one file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace zeroimpl::aio {

// Offsets, lengths and addresses are multiples of this, as direct I/O demands.
inline constexpr std::size_t kAlignment = 4096;

// One request to the disk.
struct Block {
  bool write = false;
  char* data = nullptr;
  std::uint64_t offset = 0;
  std::size_t length = 0;
  std::int64_t result = 0;  // Set by the queue: the bytes moved, or minus an errno.
};

// One thread submits and reaps, with no more blocks in flight than the depth that the queue was
// made for. No method allocates or throws: whatever goes wrong is the result of a block.
class Queue {
 public:
  virtual ~Queue() = default;

  // Starts the blocks. Each comes back from `reap` exactly once, even one that could not start.
  virtual void submit(Block* const* blocks, std::size_t count) noexcept = 0;

  // Sleeps until a block ends, and appends all that have ended to `ended`, which has room. If
  // `wakeable`, a call of `wake` since the last such sleep ends it too. It may return early.
  virtual void reap(std::vector<Block*>& ended, bool wakeable) noexcept = 0;

  // May be called from any thread.
  virtual void wake() noexcept = 0;
};

// Throws std::system_error if the system refuses.
using MakeQueue = std::unique_ptr<Queue>(int fd, std::size_t depth);

MakeQueue make_libaio_queue;
MakeQueue make_thread_queue;

// The name of the capsule in which `_libaio` hands `make_libaio_queue` to `_native`.
inline constexpr char kLibaioCapsule[] = "zeroimpl.aio._libaio.make_queue";

}  // namespace zeroimpl::aio
