// The queue that works everywhere: helper threads, each inside one blocking pread or pwrite.
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <mutex>

#include "aio/queue.h"
#include "aio/spawn.h"

namespace zeroimpl::aio {
namespace {

// In a deeper queue, the other blocks wait for a helper.
constexpr std::size_t kMostHelpers = 32;

class ThreadQueue final : public Queue {
 public:
  ThreadQueue(int fd, std::size_t depth) : fd_(fd) {
    waiting_.reserve(depth);
    ended_.reserve(depth);
    helpers_.reserve(kMostHelpers);
    try {
      while (helpers_.size() < std::min(depth, kMostHelpers)) {
        helpers_.push_back(spawn([this] { help(); }));
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  ~ThreadQueue() override { stop(); }

  void submit(Block* const* blocks, std::size_t count) noexcept override {
    {
      const std::lock_guard lock(mutex_);
      waiting_.insert(waiting_.end(), blocks, blocks + count);
    }
    for (std::size_t i = 0; i < count; ++i) for_helpers_.notify_one();
  }

  void reap(std::vector<Block*>& ended, bool wakeable) noexcept override {
    std::unique_lock lock(mutex_);
    for_reaper_.wait(lock, [&] { return !ended_.empty() || (wakeable && woken_); });
    if (wakeable) woken_ = false;
    ended.insert(ended.end(), ended_.begin(), ended_.end());
    ended_.clear();
  }

  void wake() noexcept override {
    const std::lock_guard lock(mutex_);
    woken_ = true;
    for_reaper_.notify_one();
  }

 private:
  void help() noexcept {
    while (Block* block = next()) {
      const auto offset = static_cast<off_t>(block->offset);
      const ssize_t moved = block->write ? pwrite(fd_, block->data, block->length, offset)
                                         : pread(fd_, block->data, block->length, offset);
      block->result = moved < 0 ? -errno : moved;
      {
        const std::lock_guard lock(mutex_);
        ended_.push_back(block);
      }
      for_reaper_.notify_one();
    }
  }

  // The oldest waiting block, or null when it is time to stop.
  Block* next() {
    std::unique_lock lock(mutex_);
    for_helpers_.wait(lock, [&] { return !waiting_.empty() || stopping_; });
    if (waiting_.empty()) return nullptr;
    Block* block = waiting_.front();
    waiting_.erase(waiting_.begin());
    return block;
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    for_helpers_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  const int fd_;
  std::vector<std::thread> helpers_;

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable for_helpers_, for_reaper_;
  std::vector<Block*> waiting_, ended_;
  bool woken_ = false, stopping_ = false;
};

}  // namespace

std::unique_ptr<Queue> make_thread_queue(int fd, std::size_t depth) {
  return std::make_unique<ThreadQueue>(fd, depth);
}

}  // namespace zeroimpl::aio
