// The CPU kernels as their callers see them: choose a path, then run on several threads.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "update.h"
#include "cpu/path.h"
#include "dtype.h"

namespace zeroimpl {

// The paths that this processor can run, fastest first.
const std::vector<const Path*>& supported_paths();

// Throws std::invalid_argument unless `name` is a supported path.
const Path& find_path(const std::string& name);

// The ranges must not overlap. `targets` has one for each, or is empty for an update in place.
void update(const Path& path, const std::vector<Range>& ranges, std::size_t threads,
            const std::vector<Target>& targets = {});

double squared_norm(const Path& path, const void* data, DType dtype, std::size_t length,
                    std::size_t threads);

}  // namespace zeroimpl
