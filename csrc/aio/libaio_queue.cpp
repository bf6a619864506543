// The queue of Linux's asynchronous I/O. It is only asynchronous on a file opened with O_DIRECT.
#include <libaio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "aio/queue.h"

namespace zeroimpl::aio {
namespace {

// Both the kernel and `wake` ring it, so that one sleep waits for the disk and for new work.
class Bell {
 public:
  Bell() : fd_(eventfd(0, EFD_CLOEXEC)) {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  Bell(const Bell&) = delete;
  ~Bell() { close(fd_); }

  int fd() const { return fd_; }
  void ring() const { eventfd_write(fd_, 1); }
  void wait() const {
    eventfd_t rings;
    eventfd_read(fd_, &rings);
  }

 private:
  const int fd_;
};

class LibaioQueue final : public Queue {
 public:
  LibaioQueue(int fd, std::size_t depth) : fd_(fd), controls_(depth), events_(depth) {
    for (iocb& control : controls_) idle_.push_back(&control);
    batch_.reserve(depth);
    refused_.reserve(depth);
    if (const int status = io_setup(static_cast<int>(depth), &context_); status < 0) {
      throw std::system_error(-status, std::generic_category(), "io_setup");
    }
  }

  ~LibaioQueue() override {
    if (!broken_) io_destroy(context_);
  }

  void submit(Block* const* blocks, std::size_t count) noexcept override {
    batch_.clear();
    for (std::size_t i = 0; i < count; ++i) batch_.push_back(prepare(blocks[i]));
    // The kernel takes a prefix of the batch. An error is about the first block alone.
    for (std::size_t taken = 0; taken < count;) {
      const int status = broken_ ? broken_ : io_submit(context_, count - taken, &batch_[taken]);
      if (status > 0) {
        taken += status;
      } else {
        refused_.push_back(finish(batch_[taken++], status < 0 ? status : -EAGAIN));
      }
    }
  }

  void reap(std::vector<Block*>& ended, bool wakeable) noexcept override {
    if (!refused_.empty()) {
      ended.insert(ended.end(), refused_.begin(), refused_.end());
      refused_.clear();
      return;
    }
    if (wakeable) bell_.wait();
    if (idle_.size() == controls_.size()) return;

    timespec at_once{};
    const int count = io_getevents(context_, wakeable ? 0 : 1, events_.size(), events_.data(),
                                   wakeable ? &at_once : nullptr);
    if (count == -EINTR) return bell_.ring();  // What rang the bell is still to be collected.
    if (count < 0) return break_down(count, ended);
    for (int i = 0; i < count; ++i) {
      ended.push_back(finish(events_[i].obj, static_cast<long>(events_[i].res)));
    }
  }

  void wake() noexcept override { bell_.ring(); }

 private:
  iocb* prepare(Block* block) {
    iocb* control = idle_.back();
    idle_.pop_back();
    (block->write ? io_prep_pwrite : io_prep_pread)(control, fd_, block->data, block->length,
                                                    block->offset);
    io_set_eventfd(control, bell_.fd());
    control->data = block;
    return control;
  }

  Block* finish(iocb* control, std::int64_t result) {
    Block* block = static_cast<Block*>(control->data);
    block->result = result;
    control->data = nullptr;
    idle_.push_back(control);
    return block;
  }

  // Fails all blocks, from now on. io_destroy waits until the kernel has left their memory.
  void break_down(int status, std::vector<Block*>& ended) {
    io_destroy(context_);
    broken_ = status;
    for (iocb& control : controls_) {
      if (control.data) ended.push_back(finish(&control, status));
    }
  }

  const int fd_;
  Bell bell_;
  io_context_t context_ = nullptr;
  int broken_ = 0;  // Minus the errno with which the context was lost.
  std::vector<iocb> controls_;
  std::vector<io_event> events_;
  std::vector<iocb*> idle_, batch_;
  std::vector<Block*> refused_;
};

}  // namespace

std::unique_ptr<Queue> make_libaio_queue(int fd, std::size_t depth) {
  return std::make_unique<LibaioQueue>(fd, depth);
}

}  // namespace zeroimpl::aio
