// The transfers that wait for the disk, cut into blocks in the order of their arrival.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "aio/queue.h"
#include "aio/transfer.h"

namespace zeroimpl::aio {

// A block, with what its worker must remember about it.
struct Slot : Block {
  std::shared_ptr<Transfer> transfer;
  int stalls = 0;  // Attempts in a row that the system has put off.
};

// Shared by all workers. One that finds it empty is noted as hungry, and the next transfer wakes
// the worker's queue. A worker that leaves blocks behind wakes the next hungry one.
class Backlog {
 public:
  Backlog(std::size_t block_size, std::size_t workers) : block_size_(block_size) {
    hungry_.reserve(workers);
  }

  void add(std::shared_ptr<Transfer> transfer) {
    const std::lock_guard lock(mutex_);
    if (closed_) throw std::invalid_argument("the swap file is closed");
    if (transfer->length == 0) return;
    transfers_.push_back(std::move(transfer));
    transfers_.back()->begin();
    wake_one();
  }

  // Fills slots from `idle` and moves them to `ready`. Returns false if none will ever be filled.
  // A worker that does not `refill` takes nothing more until these end, so it is not hungry.
  bool take(Queue& queue, std::vector<Slot*>& idle, std::vector<Block*>& ready, bool refill) {
    const std::lock_guard lock(mutex_);
    hungry_.erase(std::remove(hungry_.begin(), hungry_.end(), &queue), hungry_.end());
    while (!idle.empty() && !transfers_.empty()) {
      if (cut(*idle.back())) {
        ready.push_back(idle.back());
        idle.pop_back();
      }
    }
    if (!transfers_.empty()) {
      wake_one();
      return true;
    }
    if (!closed_ && !idle.empty() && (refill || ready.empty())) hungry_.push_back(&queue);
    return !closed_;
  }

  // Refuses further transfers. Those already here are still served.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    while (!hungry_.empty()) wake_one();
  }

 private:
  // Puts the oldest transfer's next block in `slot`, or gives up its rest if it has failed.
  bool cut(Slot& slot) {
    const std::shared_ptr<Transfer>& transfer = transfers_.front();
    const bool failed = transfer->error() != 0;
    const std::size_t rest = transfer->length - cursor_;
    const std::size_t length = failed ? rest : std::min(rest, block_size_);
    if (failed) {
      transfer->settle(length, 0);
    } else {
      slot = {{transfer->write, transfer->data + cursor_, transfer->offset + cursor_, length},
              transfer};
    }
    cursor_ += length;
    if (length == rest) {
      transfers_.pop_front();
      cursor_ = 0;
    }
    return !failed;
  }

  void wake_one() {
    if (hungry_.empty()) return;
    hungry_.front()->wake();
    hungry_.erase(hungry_.begin());
  }

  const std::size_t block_size_;

  std::mutex mutex_;  // Guards all that follows.
  std::deque<std::shared_ptr<Transfer>> transfers_;
  std::size_t cursor_ = 0;  // The bytes of the oldest transfer that have been handed out.
  std::vector<Queue*> hungry_;
  bool closed_ = false;
};

}  // namespace zeroimpl::aio
