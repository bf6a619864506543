// zeroimpl.aio._libaio: the only module that is linked against libaio. Where the library is
// missing, this import fails and nothing else does. It holds one capsule, for `_native.Engine`.
#include <Python.h>

#include "aio/queue.h"

PyMODINIT_FUNC PyInit__libaio() {
  using namespace zeroimpl::aio;
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "_libaio", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

  PyObject* module = PyModule_Create(&definition);
  if (!module) return nullptr;
  PyObject* capsule =
      PyCapsule_New(reinterpret_cast<void*>(&make_libaio_queue), kLibaioCapsule, nullptr);
  if (PyModule_AddObjectRef(module, "make_queue", capsule) < 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}
