// Our JSON builder against the library's own.
#include "runtime/base/json.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace yoke;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    const std::string ours = dump_json(parse_json(text, "the input"));
    if (nlohmann::json::parse(ours) != nlohmann::json::parse(text)) std::abort();
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
