// Drives the I/O engine without Python, so that a sanitizer sees all of the program.
//
//   aio_stress DIRECTORY
//
// The linker's --wrap puts the faults below between the engine and the system.
#include <fcntl.h>
#include <libaio.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <random>
#include <string>

// One translation unit builds in half the time of four.
#include "aio/engine.cpp"
#include "aio/libaio_queue.cpp"
#include "aio/thread_queue.cpp"

using namespace zeroimpl::aio;

#define CHECK(condition)                                                     \
  if (!(condition)) {                                                        \
    std::fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition);    \
    std::_Exit(1);                                                           \
  }

constexpr std::size_t kPage = kAlignment;

// Faults.

enum class Weather { calm, flaky, jammed, lost };
std::atomic<Weather> weather{Weather::calm};
std::atomic<unsigned> faults{0};

// Relaxed, or these would order the engine's threads and hide their races.
bool is(Weather which) { return weather.load(std::memory_order_relaxed) == which; }

bool flake() {
  thread_local std::minstd_rand random;
  if (!is(Weather::flaky) || random() % 5) return false;
  faults.fetch_add(1, std::memory_order_relaxed);
  return true;
}

template <class Call>
ssize_t flaky_call(std::size_t length, Call call) {
  if (flake()) return errno = EINTR, -1;
  const ssize_t moved = call(length > kPage && flake() ? kPage : length);
  return moved > static_cast<ssize_t>(kPage) && flake() ? moved - 100 : moved;
}

extern "C" {
decltype(io_submit) __real_io_submit;
decltype(io_getevents) __real_io_getevents;
decltype(pread) __real_pread;
decltype(pwrite) __real_pwrite;

int __wrap_io_submit(io_context_t context, long count, iocb** controls) {
  if (is(Weather::jammed) || flake()) return -EAGAIN;
  if (flake()) controls[0]->u.c.nbytes = kPage;
  return __real_io_submit(context, flake() ? 1 : count, controls);
}

int __wrap_io_getevents(io_context_t context, long least, long most, io_event* events,
                        timespec* timeout) {
  if (is(Weather::lost)) return -EPERM;
  return flake() ? -EINTR : __real_io_getevents(context, least, most, events, timeout);
}

ssize_t __wrap_pread(int fd, void* data, std::size_t length, off_t offset) {
  return flaky_call(length, [&](std::size_t n) { return __real_pread(fd, data, n, offset); });
}

ssize_t __wrap_pwrite(int fd, const void* data, std::size_t length, off_t offset) {
  return flaky_call(length, [&](std::size_t n) { return __real_pwrite(fd, data, n, offset); });
}
}

// A transfer with memory of its own, which is freed the moment that the transfer is done.
struct Job {
  Job(Engine& engine, bool write, std::size_t first_page, std::size_t pages, char seed = 0)
      : data(static_cast<char*>(std::aligned_alloc(kPage, pages * kPage))),
        transfer(std::make_shared<Transfer>(write, first_page * kPage, data, pages * kPage)) {
    for (std::size_t page = 0; page < pages; ++page) {
      std::memset(data + page * kPage, seed + page, kPage);
    }
    engine.submit(transfer);
  }
  Job(const Job&) = delete;
  ~Job() {
    wait();
    std::free(data);
  }

  int wait() {
    CHECK(transfer->wait(std::chrono::seconds(120)));
    return transfer->error();
  }

  char* const data;
  const std::shared_ptr<Transfer> transfer;
};

// Three callers write and read back their own parts of a real file, all at once.
void stress(int fd, MakeQueue* make_queue, const Settings& settings) {
  constexpr std::size_t kJobs = 4, kPages = 12;
  Engine engine(fd, settings, make_queue);
  const auto call = [&](std::size_t caller) {
    std::minstd_rand random(caller + 1);
    for (int round = 0; round < 3; ++round) {
      std::deque<Job> writes, reads;
      for (std::size_t i = 0; i < kJobs; ++i) {
        const std::size_t pages = 1 + random() % kPages;
        writes.emplace_back(engine, true, (caller * kJobs + i) * kPages, pages, random());
      }
      for (Job& write : writes) {
        CHECK(write.wait() == 0);
        reads.emplace_back(engine, false, write.transfer->offset / kPage,
                           write.transfer->length / kPage);
      }
      CHECK(Job(engine, false, 1 << 20, kPages).wait() == kShort);
      CHECK(engine.counters().size() == settings.threads);
      for (std::size_t i = 0; i < kJobs; ++i) {
        CHECK(reads[i].wait() == 0);
        CHECK(std::memcmp(reads[i].data, writes[i].data, reads[i].transfer->length) == 0);
      }
    }
  };
  std::thread second(call, 1), third(call, 2);
  call(0);
  second.join();
  third.join();

  Job last(engine, true, 0, kPages);
  std::thread closer([&] { engine.close(); });
  engine.close();
  CHECK(last.transfer->done() && last.wait() == 0);
  closer.join();
}

void lasting_faults_are_errors(int fd) {
  Engine engine(fd, {kPage, 4, 2, false, true}, make_libaio_queue);
  weather = Weather::jammed;
  CHECK(Job(engine, true, 0, 64).wait() == EAGAIN);
  weather = Weather::calm;
  CHECK(Job(engine, true, 0, 64).wait() == 0);
  weather = Weather::lost;
  CHECK(Job(engine, false, 0, 64).wait() == EPERM);
  CHECK(Job(engine, false, 0, 64).wait() == EPERM);
  weather = Weather::calm;
}

// A disk that ends one block at a time, oldest first. It logs a submission as its pages in
// brackets, and an ending as a dot. It is made to wait for `go`, so that the log is certain.
struct SlowDisk final : Queue {
  SlowDisk(std::string& log, std::promise<void>& asleep, std::future<void> go)
      : log(log), asleep(asleep), go(std::move(go)) {}

  void submit(Block* const* blocks, std::size_t count) noexcept override {
    log += '[';
    for (std::size_t i = 0; i < count; ++i) {
      log += std::to_string(blocks[i]->offset / kPage);
      flying.push_back(blocks[i]);
    }
    log += ']';
  }

  void reap(std::vector<Block*>& ended, bool) noexcept override {
    if (go.valid()) {
      asleep.set_value();
      go.get();
    }
    if (flying.empty()) return;
    log += '.';
    flying.front()->result = flying.front()->length;
    ended.push_back(flying.front());
    flying.pop_front();
  }

  void wake() noexcept override {}

  std::string& log;
  std::promise<void>& asleep;
  std::future<void> go;
  std::deque<Block*> flying;
};

// What the disk sees of three transfers, of pages 7 and 8, of page 0, and of pages 3 to 5.
std::string submissions(bool single_submit, bool overlap_events) {
  std::string log;
  std::promise<void> asleep, go;
  Engine engine(-1, {kPage, 3, 1, single_submit, overlap_events}, [&](int, std::size_t) {
    return std::make_unique<SlowDisk>(log, asleep, go.get_future());
  });
  asleep.get_future().get();
  Job first(engine, true, 7, 2), second(engine, false, 0, 1), third(engine, true, 3, 3);
  go.set_value();
  engine.close();
  return log;
}

int main(int, char** arguments) {
  CHECK(submissions(false, true) == "[780].[3].[4].[5]...");
  CHECK(submissions(true, true) == "[7][8][0].[3].[4].[5]...");
  CHECK(submissions(false, false) == "[780]...[345]...");
  CHECK(submissions(true, false) == "[7][8][0]...[3][4][5]...");

  const int fd = open(arguments[1], O_TMPFILE | O_RDWR | O_DIRECT, 0600);
  CHECK(fd >= 0);
  for (const Weather today : {Weather::calm, Weather::flaky}) {
    weather = today;
    for (MakeQueue* make_queue : {make_libaio_queue, make_thread_queue}) {
      stress(fd, make_queue, {2 * kPage, 4, 3, false, true});
      stress(fd, make_queue, {3 * kPage, 5, 2, true, false});
      stress(fd, make_queue, {8 * kPage, 1, 1, false, true});
    }
  }
  CHECK(faults > 100);
  lasting_faults_are_errors(fd);
  std::puts("passed");
}
