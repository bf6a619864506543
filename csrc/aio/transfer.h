// One read or write of any size, and how far it has come.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>

namespace zeroimpl::aio {

// In place of an errno: the system reported no error, and yet moved too little to go on.
inline constexpr int kShort = -1;

class Transfer {
 public:
  Transfer(bool write, std::uint64_t offset, char* data, std::size_t length)
      : write(write), offset(offset), data(data), length(length) {}

  const bool write;
  const std::uint64_t offset;
  char* const data;
  const std::size_t length;

  // Whether nothing will touch the memory, as is also the case before submission.
  bool done() const {
    const std::lock_guard lock(mutex_);
    return unsettled_ == 0;
  }

  // Sleeps until it is done, or for `timeout`, and says whether it is done.
  bool wait(std::chrono::milliseconds timeout) const {
    std::unique_lock lock(mutex_);
    return settled_.wait_for(lock, timeout, [&] { return unsettled_ == 0; });
  }

  // 0, or how the first failing block failed: an errno or kShort.
  int error() const {
    const std::lock_guard lock(mutex_);
    return error_;
  }

  // The engine's side. After `begin`, each byte is settled once: moved, failed or given up.
  void begin() {
    const std::lock_guard lock(mutex_);
    unsettled_ = length;
    error_ = 0;
  }

  void settle(std::size_t bytes, int error) {
    std::unique_lock lock(mutex_);
    if (!error_) error_ = error;
    unsettled_ -= bytes;
    if (unsettled_) return;
    lock.unlock();
    settled_.notify_all();
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable settled_;
  std::size_t unsettled_ = 0;
  int error_ = 0;
};

}  // namespace zeroimpl::aio
