// A request body. Batch lines go through the same readers of fields.
#include "runtime/serve/openai_request.h"

#include <cstdint>
#include <nlohmann/json.hpp>

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace yoke;
  try {
    const Json body = parse_json({reinterpret_cast<const char*>(data), size}, "the request body");
    const Json* messages = find_member(body, "messages");
    dump_json(sampling_json(read_completion_request(body, messages != nullptr, {}).sampling));
    if (messages != nullptr) dump_json(Field{"messages", *messages}.messages());
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
