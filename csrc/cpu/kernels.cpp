#include "cpu/kernels.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "cpu/threads.h"

namespace zeroimpl {
namespace {

// Threads take work a block at a time. The norm's last bits depend on this size.
constexpr std::size_t kBlock = 1 << 18;

// A thread is worth starting for this many elements.
constexpr std::size_t kUpdatePerThread = kBlock;
constexpr std::size_t kNormPerThread = 4 * kBlock;

std::vector<const Path*> detect_paths() {
  std::vector<const Path*> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    paths.push_back(&avx512_path);
  }
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can test for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) paths.push_back(&avx2_path);
#elif defined(__aarch64__)
  paths.push_back(&neon_path);
#endif
  paths.push_back(&scalar_path);
  return paths;
}

}  // namespace

const std::vector<const Path*>& supported_paths() {
  static const std::vector<const Path*> paths = detect_paths();
  return paths;
}

const Path& find_path(const std::string& name) {
  for (const Path* path : supported_paths()) {
    if (name == path->name) return *path;
  }
  throw std::invalid_argument("this processor has no vector path named '" + name + "'");
}

void update(const Path& path, const std::vector<Range>& ranges, std::size_t threads,
            const std::vector<Target>& targets) {
  if (!targets.empty() && targets.size() != ranges.size()) {
    throw std::invalid_argument("each range needs a target");
  }
  struct Block {
    const Range* range;
    Target target;
    std::size_t begin, end;
  };
  std::vector<Block> blocks;
  std::size_t elements = 0;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const Range& range = ranges[i];
    const Target own{range.master ? range.master : range.weight, range.exp_avg, range.exp_avg_sq};
    const Target target = targets.empty() ? own : targets[i];
    if (range.length && (!target.master || (has_exp_avg(range.rule) && !target.exp_avg) ||
                         (has_exp_avg_sq(range.rule) && !target.exp_avg_sq))) {
      throw std::invalid_argument("a target has a null address");
    }
    for (std::size_t begin = 0; begin < range.length; begin += kBlock) {
      blocks.push_back({&range, target, begin, std::min(begin + kBlock, range.length)});
    }
    elements += range.length;
  }
  parallel_for(blocks.size(), std::min(threads, elements / kUpdatePerThread), [&](std::size_t i) {
    path.update(*blocks[i].range, blocks[i].target, blocks[i].begin, blocks[i].end);
  });
}

double squared_norm(const Path& path, const void* data, DType dtype, std::size_t length,
                    std::size_t threads) {
  std::vector<double> sums((length + kBlock - 1) / kBlock);
  parallel_for(sums.size(), std::min(threads, length / kNormPerThread), [&](std::size_t i) {
    sums[i] = path.squared_norm(data, dtype, i * kBlock, std::min((i + 1) * kBlock, length));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace zeroimpl
