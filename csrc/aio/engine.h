// Moves transfers between memory and one file, in the background.
//
//   submit ──> backlog ──┬──> worker ──> queue ──> disk
//              (blocks)  └──> worker ──> queue ──> disk
//
// Workers take blocks from one backlog without regard to the transfer that they belong to, so the
// queues stay full from one transfer to the next. A thread with nothing to do sleeps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "aio/backlog.h"
#include "aio/queue.h"
#include "aio/transfer.h"

namespace zeroimpl::aio {

// The config's `aio` block.
struct Settings {
  std::size_t block_size;
  std::size_t queue_depth;
  std::size_t threads;
  bool single_submit;
  bool overlap_events;
};

// What one worker has done so far.
struct Counters {
  std::uint64_t blocks = 0;       // Submitted, each attempt counted.
  std::uint64_t submissions = 0;  // Calls that submitted them.
  std::uint64_t refills = 0;      // Times that it added to a queue that was not empty.
  std::uint64_t deepest = 0;      // The most blocks in flight at once.
};

class Worker;

class Engine {
 public:
  // `fd` must stay open until `close` has returned.
  Engine(int fd, const Settings& settings, const std::function<MakeQueue>& make_queue);
  ~Engine();

  // Returns at once. The memory must last until the transfer is done.
  void submit(std::shared_ptr<Transfer> transfer);

  // Finishes every transfer and ends the threads.
  void close();

  std::vector<Counters> counters() const;

 private:
  Backlog backlog_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::mutex closing_;
};

}  // namespace zeroimpl::aio
