// zeroimpl.kernels._cuda where the kernels could not be built. Importing it raises the reason,
// since pip hides what a successful build prints.
#include <Python.h>

PyMODINIT_FUNC PyInit__cuda() {
  static const unsigned char reason[] = {
#include "reason.inc"  // UTF-8 bytes, written by setup.py
      , 0};
  return PyErr_Format(PyExc_ImportError, "%s", reason);
}
