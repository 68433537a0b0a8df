// Preloaded into a rank, this strikes when the rank logs a line that contains $FAULT_LINE. $FAULT is a signal's number,
// or 0 to hang that one thread. So faults hit an exact phase, and the product needs no hook for them.
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
extern "C" std::size_t fwrite(const void* data, std::size_t size, std::size_t count, FILE* file) {
  static const auto real_fwrite = reinterpret_cast<decltype(&fwrite)>(dlsym(RTLD_NEXT, "fwrite"));
  static const char* const line = std::getenv("FAULT_LINE");
  static const char* const fault = std::getenv("FAULT");
  static bool struck = false;
  const std::size_t written = real_fwrite(data, size, count, file);
  const std::string_view text(static_cast<const char*>(data), size * count);
  if (line == nullptr || fault == nullptr || text.find(line) == std::string_view::npos) return written;
  if (std::exchange(struck, true)) return written;

  std::this_thread::sleep_for(std::chrono::milliseconds(400));  // Heartbeats carry the new phase.
  dprintf(STDERR_FILENO, "fault strikes\n");
  const int signal = std::stoi(fault);
  while (signal == 0) pause();
  std::raise(signal);
  return written;
}
