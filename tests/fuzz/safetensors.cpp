// The header of a safetensors file, and the index of a sharded checkpoint.
#include "runtime/model/safetensors.h"

#include <cstdlib>

#include "runtime/base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace yoke;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const std::uint64_t file_bytes = size + 4096;
  try {
    if (text.find("weight_map") != std::string_view::npos) {
      for (const auto& [name, file] : parse_shard_index(text, "index")) {
        if (!(std::filesystem::path("/model") / file).lexically_normal().string().starts_with("/model")) std::abort();
      }
    } else {
      for (const auto& [name, tensor] : parse_safetensors_header(text, file_bytes, "file")) {
        if (tensor.offset > file_bytes || tensor.bytes > file_bytes - tensor.offset) std::abort();
      }
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
