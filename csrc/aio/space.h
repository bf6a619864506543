// The two uses of fallocate(2). Each returns 0 or an errno.
//
// posix_fallocate will not do: it cannot punch holes, and where the file system lacks the call it
// writes single bytes, which O_DIRECT refuses.
#pragma once

#include <fcntl.h>

#include <cerrno>
#include <cstdint>

namespace zeroimpl::aio {

#ifdef __linux__

inline int allocate(int fd, std::int64_t offset, std::int64_t length) {
  return fallocate(fd, 0, offset, length) ? errno : 0;
}

inline int punch_hole(int fd, std::int64_t offset, std::int64_t length) {
  return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length) ? errno : 0;
}

#else

inline int allocate(int, std::int64_t, std::int64_t) { return EOPNOTSUPP; }
inline int punch_hole(int, std::int64_t, std::int64_t) { return EOPNOTSUPP; }

#endif

}  // namespace zeroimpl::aio
