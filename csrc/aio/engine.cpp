#include "aio/engine.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <thread>

#include "aio/spawn.h"

namespace zeroimpl::aio {

// A block that the system puts off is tried again after a pause, this many times in a row.
constexpr int kMostStalls = 1000;
constexpr std::chrono::milliseconds kPause{1};

// A thread that keeps one queue full. Each of its slots is idle, ready or in flight.
class Worker {
 public:
  Worker(const Settings& settings, Backlog& backlog, std::unique_ptr<Queue> queue)
      : settings_(settings),
        backlog_(backlog),
        queue_(std::move(queue)),
        slots_(settings.queue_depth) {
    for (Slot& slot : slots_) idle_.push_back(&slot);
    ready_.reserve(slots_.size());
    ended_.reserve(slots_.size());
    thread_ = spawn([this] { run(); });
  }

  void join() {
    if (thread_.joinable()) thread_.join();
  }

  Counters counters() const {
    const std::lock_guard lock(counting_);
    return counters_;
  }

 private:
  void run() noexcept {
    for (bool open = true; open || idle_.size() < slots_.size();) {
      if (may_submit()) {
        open = backlog_.take(*queue_, idle_, ready_, settings_.overlap_events);
        submit();
      }
      // Only a worker that could start a new block cares to hear of one.
      const bool hungry = open && !idle_.empty() && may_submit();
      if (hungry || in_flight_) collect(hungry);
    }
    queue_.reset();  // The kernel is slow to free a queue, so all workers do it at once.
  }

  bool may_submit() const { return settings_.overlap_events || in_flight_ == 0; }

  void submit() {
    if (ready_.empty()) return;
    const std::size_t batch = settings_.single_submit ? 1 : ready_.size();
    std::size_t submissions = 0;
    for (std::size_t first = 0; first < ready_.size(); first += batch, ++submissions) {
      queue_->submit(&ready_[first], batch);
    }
    const std::lock_guard lock(counting_);
    counters_.blocks += ready_.size();
    counters_.submissions += submissions;
    counters_.refills += in_flight_ > 0;
    in_flight_ += ready_.size();
    counters_.deepest = std::max<std::uint64_t>(counters_.deepest, in_flight_);
    ready_.clear();
  }

  void collect(bool hungry) {
    queue_->reap(ended_, hungry);
    in_flight_ -= ended_.size();
    bool stalled = false;
    for (Block* block : ended_) {
      Slot& slot = static_cast<Slot&>(*block);
      if (settle(slot)) {
        slot.transfer.reset();
        idle_.push_back(&slot);
      } else {
        stalled |= slot.stalls > 0;
        ready_.push_back(&slot);
      }
    }
    ended_.clear();
    if (stalled) std::this_thread::sleep_for(kPause);
  }

  // Books a block's result. Returns false if what is left of the block must be submitted again.
  static bool settle(Slot& slot) {
    const bool put_off = slot.result == -EAGAIN || slot.result == -EINTR;
    if (put_off && ++slot.stalls < kMostStalls) return false;

    // Direct I/O can only resume at an aligned place, so an odd tail is moved again.
    const std::size_t moved = std::max<std::int64_t>(slot.result, 0) / kAlignment * kAlignment;
    if (moved == 0) {
      slot.transfer->settle(slot.length, slot.result < 0 ? static_cast<int>(-slot.result) : kShort);
      return true;
    }
    slot.data += moved;
    slot.offset += moved;
    slot.length -= moved;
    slot.stalls = 0;
    slot.transfer->settle(moved, 0);
    return slot.length == 0;
  }

  const Settings settings_;
  Backlog& backlog_;
  std::unique_ptr<Queue> queue_;

  std::vector<Slot> slots_;
  std::vector<Slot*> idle_;
  std::vector<Block*> ready_, ended_;
  std::size_t in_flight_ = 0;

  mutable std::mutex counting_;
  Counters counters_;
  std::thread thread_;
};

Engine::Engine(int fd, const Settings& settings, const std::function<MakeQueue>& make_queue)
    : backlog_(settings.block_size, settings.threads) {
  if (!settings.block_size || settings.block_size % kAlignment) {
    throw std::invalid_argument("the block size must be a positive multiple of 4096");
  }
  if (!settings.queue_depth || !settings.threads) {
    throw std::invalid_argument("the queue depth and the number of threads must be positive");
  }
  workers_.reserve(settings.threads);
  try {
    while (workers_.size() < settings.threads) {
      workers_.push_back(
          std::make_unique<Worker>(settings, backlog_, make_queue(fd, settings.queue_depth)));
    }
  } catch (...) {
    close();
    throw;
  }
}

Engine::~Engine() { close(); }

void Engine::submit(std::shared_ptr<Transfer> transfer) {
  const auto address = reinterpret_cast<std::uintptr_t>(transfer->data);
  if ((address | transfer->offset | transfer->length) % kAlignment) {
    throw std::invalid_argument("a transfer must be aligned to 4096 bytes");
  }
  if (!transfer->done()) throw std::invalid_argument("the transfer is already in flight");
  backlog_.add(std::move(transfer));
}

void Engine::close() {
  const std::lock_guard lock(closing_);
  backlog_.close();
  for (const auto& worker : workers_) worker->join();
}

std::vector<Counters> Engine::counters() const {
  std::vector<Counters> all;
  for (const auto& worker : workers_) all.push_back(worker->counters());
  return all;
}

}  // namespace zeroimpl::aio
