// Lets tests/helpers/emulation.py, through ctypes, decide when each emulated launch runs.
#include <vector>

#include "cuda/runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

static std::vector<std::function<void()>> deferred;

// From now on a launch does not run; `announce` receives its number instead. Null ends that.
EXPORTED void defer_launches(void (*announce)(int64_t)) {
  torchfast::cuda::defer = nullptr;
  if (announce == nullptr) return;
  torchfast::cuda::defer = [=](std::function<void()> launch) {
    deferred.push_back(std::move(launch));
    announce(deferred.size() - 1);
  };
}

EXPORTED void run_launch(int64_t number) { deferred.at(number)(); }
EXPORTED int64_t count_launches() { return torchfast::cuda::launches; }
