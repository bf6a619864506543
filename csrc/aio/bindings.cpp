// zeroimpl.aio._native. It takes addresses rather than tensors, so it needs no torch; the Python
// wrappers keep the memory alive. No thread of the engine ever touches Python.
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <system_error>

#include "aio/peer_reader.h"
#include "aio/engine.h"
#include "aio/space.h"

namespace py = pybind11;

namespace zeroimpl::aio {
namespace {

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
// inside the destructor of py::gil_scoped_release would abort the process. `call` must not throw.
template <class Call>
auto without_gil(Call call) {
  PyThreadState* state = PyEval_SaveThread();
  const auto result = call();
  PyEval_RestoreThread(state);
  return result;
}

// A forked child has copies of our locks but not the threads that hold them or wait for them, so
// it must leave its copy of an object alone.
template <class T, class... Arguments>
std::shared_ptr<T> make_for_this_process(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [owner = getpid()](T* object) {
            if (getpid() == owner) delete object;
          }};
}

std::shared_ptr<Transfer> make_transfer(bool write, std::uint64_t offset, std::uintptr_t address,
                                        std::size_t length) {
  if (length && !address) throw std::invalid_argument("a transfer has a null address");
  return make_for_this_process<Transfer>(write, offset, reinterpret_cast<char*>(address), length);
}

std::shared_ptr<Engine> make_engine(int fd, std::size_t block_size, std::size_t queue_depth,
                                    std::size_t threads, bool single_submit, bool overlap_events,
                                    py::handle libaio) {
  MakeQueue* make_queue = make_thread_queue;
  if (!libaio.is_none()) {
    make_queue = reinterpret_cast<MakeQueue*>(PyCapsule_GetPointer(libaio.ptr(), kLibaioCapsule));
    if (!make_queue) throw py::error_already_set();
  }
  try {
    const Settings settings{block_size, queue_depth, threads, single_submit, overlap_events};
    return make_for_this_process<Engine>(fd, settings, make_queue);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    throw py::error_already_set();
  }
}

bool bound_wait(const Transfer& transfer, int milliseconds) {
  return without_gil([&] { return transfer.wait(std::chrono::milliseconds(milliseconds)); });
}

void bound_close(Engine& engine) {
  without_gil([&] {
    engine.close();
    return true;
  });
}

py::list bound_counters(const Engine& engine) {
  py::list rows;
  for (const Counters& c : engine.counters()) {
    rows.append(py::make_tuple(c.blocks, c.submissions, c.refills, c.deepest));
  }
  return rows;
}

template <int (*change)(int, std::int64_t, std::int64_t)>
int bound_space(int fd, std::int64_t offset, std::int64_t length) {
  return without_gil([&] { return change(fd, offset, length); });
}

int bound_serve(int orders, int done) {
  return without_gil([&] { return serve(orders, done); });
}

int bound_tally_wait(Tally& tally, std::uint64_t target, int milliseconds) {
  return without_gil([&] { return tally.wait(target, milliseconds); });
}

}  // namespace
}  // namespace zeroimpl::aio

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  using namespace zeroimpl::aio;
  module.attr("ALIGNMENT") = kAlignment;
  module.attr("SHORT") = kShort;
  module.def("allocate", bound_space<allocate>, "fd"_a, "offset"_a, "length"_a);
  module.def("punch_hole", bound_space<punch_hole>, "fd"_a, "offset"_a, "length"_a);

  module.def("read_process", read_process, "pid"_a, "source"_a, "target"_a, "length"_a);
  module.def("serve", bound_serve, "orders"_a, "done"_a);

  py::class_<Tally>(module, "Tally")
      .def(py::init<int>(), "pipe"_a)
      .def("wait", bound_tally_wait, "target"_a, "milliseconds"_a);

  py::class_<Transfer, std::shared_ptr<Transfer>>(module, "Transfer")
      .def(py::init(&make_transfer), "write"_a, "offset"_a, "address"_a, "length"_a)
      .def("done", &Transfer::done)
      .def("wait", bound_wait, "milliseconds"_a)
      .def("error", &Transfer::error);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init(&make_engine), "fd"_a, "block_size"_a, "queue_depth"_a, "threads"_a,
           "single_submit"_a, "overlap_events"_a, "libaio"_a)
      .def("submit", &Engine::submit, "transfer"_a.none(false))
      .def("close", bound_close)
      .def("counters", bound_counters);
}
