// Starts a thread that takes no signals.
//
// Ctrl-C then reaches a thread that can act on it, and a write beyond RLIMIT_FSIZE fails with
// EFBIG even in a process that SIGXFSZ would kill.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <system_error>
#include <thread>

namespace zeroimpl::aio {

template <class Body>
std::thread spawn(Body body) {
  // A thread inherits its creator's mask.
  struct Masked {
    sigset_t previous;
    Masked() {
      sigset_t all;
      sigfillset(&all);
      for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, &previous);
    }
    ~Masked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } masked;

  try {
    return std::thread([body] {
#ifdef __linux__
      pthread_setname_np(pthread_self(), "zeroimpl-aio");
#endif
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "starting a thread");
  }
}

}  // namespace zeroimpl::aio
