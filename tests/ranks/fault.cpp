// Preloaded into a rank, this strikes when the rank logs a line that contains $FAULT_LINE. $FAULT is a signal's number,
// or 0 to hang that one thread. So faults hit an exact phase, and the product needs no hook for them.
// The lines "(start)" and "(exit)" stand for the moments just before MPI_Init and after main().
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

namespace {

void strike_at(std::string_view text) {
  static const char* const line = std::getenv("FAULT_LINE");
  static const char* const fault = std::getenv("FAULT");
  static bool struck = false;
  if (line == nullptr || fault == nullptr || text.find(line) == std::string_view::npos) return;
  if (std::exchange(struck, true)) return;

  std::this_thread::sleep_for(std::chrono::milliseconds(400));  // Heartbeats carry the new phase.
  dprintf(STDERR_FILENO, "fault strikes\n");
  const int signal = std::stoi(fault);
  while (signal == 0) pause();
  std::raise(signal);
}

[[gnu::destructor]] void strike_at_exit() { strike_at("(exit)"); }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): MPI's name.
extern "C" int MPI_Init_thread(int* count, char*** words, int wanted, int* given) {
  strike_at("(start)");
  return reinterpret_cast<decltype(&MPI_Init_thread)>(dlsym(RTLD_NEXT, "MPI_Init_thread"))(count, words, wanted, given);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
extern "C" std::size_t fwrite(const void* data, std::size_t size, std::size_t count, FILE* file) {
  static const auto real_fwrite = reinterpret_cast<decltype(&fwrite)>(dlsym(RTLD_NEXT, "fwrite"));
  const std::size_t written = real_fwrite(data, size, count, file);
  strike_at({static_cast<const char*>(data), size * count});
  return written;
}
