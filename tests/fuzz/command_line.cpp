// yoke's arguments, one a line.
#include <algorithm>
#include <cstdint>

#include "runtime/base/error.h"
#include "runtime/base/strings.h"
#include "runtime/cli/settings.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::vector<std::string> words = yoke::split({reinterpret_cast<const char*>(data), size}, '\n');
  const auto opens_a_file = [](const std::string& word) {
    return word == "-c" || word.starts_with("-c=") || word.starts_with("--config");
  };
  if (std::ranges::any_of(words, opens_a_file)) return 0;
  try {
    yoke::read_settings(words);
  } catch (const yoke::InputError&) {
    return 0;
  }
  return 0;
}
