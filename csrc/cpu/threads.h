// A parallel loop on threads that live for one call.
//
// There is no thread pool, so a fork leaves nothing to repair, callers share nothing, and no idle
// thread spins beside torch's. Each helper thread inherits the caller's floating-point mode.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <thread>
#include <vector>

namespace zeroimpl {

// Runs task(0) ... task(count - 1), which must not throw, on the caller and `threads - 1` helpers.
// Each thread takes the next task when it is free, so a late or slow one holds nobody up.
template <class Task>
void parallel_for(std::size_t count, std::size_t threads, Task task) {
  std::atomic<std::size_t> next{0};
  const auto work = [&]() noexcept {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };

  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // The system has no more threads to give. Those already running do all the tasks.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace zeroimpl
