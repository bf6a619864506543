// The thread with which a CPU rank reads slices from the memory of other ranks on its host.
// zeroimpl/distributed/cpu/peer_memory.py describes the protocol.
#pragma once

#include <poll.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace zeroimpl::aio {

// From a sender: where a slice is in its memory.
struct Offer {
  std::uint64_t address, length;
};

// From this rank: where to copy the next slice that process `pid` offers.
struct Order {
  std::uint64_t address, length, pid, offers, receipts;  // the last two are pipes to that peer
};

// Copies `length` bytes from process `pid`. Like the next three functions, returns 0 or an errno.
inline int read_process(int pid, std::uint64_t source, std::uint64_t target, std::uint64_t length) {
#ifdef __linux__
  while (length) {  // a call moves at most 2 GiB
    const iovec here{reinterpret_cast<void*>(target), length};
    const iovec there{reinterpret_cast<void*>(source), length};
    const ssize_t moved = process_vm_readv(pid, &here, 1, &there, 1, 0);
    if (moved <= 0) return moved ? errno : EIO;
    source += moved, target += moved, length -= moved;
  }
  return 0;
#else
  return ENOSYS;
#endif
}

// Reads one message. Small writes to a pipe are atomic, so a message never arrives in parts.
template <class Message>
int receive(int pipe, Message& message) {
  ssize_t size;
  while ((size = read(pipe, &message, sizeof message)) < 0 && errno == EINTR) continue;
  return size == sizeof message ? 0 : size < 0 ? errno : EPIPE;
}

inline int send_byte(int pipe) {
  ssize_t size;
  while ((size = write(pipe, "", 1)) < 0 && errno == EINTR) continue;
  return size < 0 ? errno : 0;
}

// Carries out orders until their pipe is closed, or one of them fails.
inline int serve(int orders, int done) {
  for (Order order{}; receive(orders, order) == 0;) {
    Offer offer{};
    int error = receive(order.offers, offer);
    if (!error && offer.length != order.length) error = EMSGSIZE;
    if (!error) error = read_process(order.pid, offer.address, order.address, order.length);
    if (!error) error = send_byte(order.receipts);
    if (!error) error = send_byte(done);
    if (error) return error;
  }
  return 0;
}

// Counts the bytes that arrive through a non-blocking pipe, each of which stands for one finished
// copy. It takes no lock, so any thread may wait on it, even inside a finalizer.
class Tally {
 public:
  explicit Tally(int pipe) : pipe_(pipe) {}

  // Returns 1 once the count has reached `target`, 0 if not yet, and -1 if the pipe closed first.
  int wait(std::uint64_t target, int milliseconds) {
    pollfd ready{pipe_, POLLIN, 0};
    if (count_ >= target || poll(&ready, 1, milliseconds) <= 0) return count_ >= target;
    char bytes[256];
    const ssize_t size = read(pipe_, bytes, sizeof bytes);
    if (size > 0) count_ += size;
    return count_ >= target ? 1 : size ? 0 : -1;
  }

 private:
  const int pipe_;
  std::atomic<std::uint64_t> count_{0};
};

}  // namespace zeroimpl::aio
