#pragma once
// A CommandLine in the form that mpirun takes.
#include <string>
#include <vector>

#include "launcher/command_line.h"
#include "runtime/base/file.h"

namespace yoke::launcher {

// mpirun's own path: YOKE_MPIRUN, or else the one in PATH. Throws RunError where there is none.
std::filesystem::path find_mpirun();

class Invocation {
 public:
  explicit Invocation(const CommandLine& line);

  // Replaces this process with mpirun.
  [[noreturn]] void execute() const;
  // For a shell, with secrets hidden.
  [[nodiscard]] std::string text() const;

 private:
  std::filesystem::path mpirun_;
  Words words_;
  std::map<std::string, std::optional<std::string>> environment_;
  std::vector<std::pair<FileDescriptor, std::string>> hostfiles_;  // The edited ones, and their text.
};

}  // namespace yoke::launcher
