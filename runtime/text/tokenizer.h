#pragma once
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/json.h"

namespace yoke {
namespace tokenizing {
struct Parts;
}

class TextTooLong : public InputError {
 public:
  using InputError::InputError;
};

// A BPE tokenizer from tokenizer.json. Immutable: copies are cheap, and any thread may use it.
class Tokenizer {
 public:
  // Throws an InputError that names any component that is not implemented.
  explicit Tokenizer(const Json& description);

  // Reads the folder's tokenizer.json, with the added tokens of tokenizer_config.json. Empty without the former.
  static std::optional<Tokenizer> load(const std::filesystem::path& folder);

  // `add_special_tokens` applies the post-processor, which adds BOS for some families: right for a raw prompt.
  // Throws InputError unless `text` is UTF-8. Gives up with TextTooLong once it is sure to pass `token_limit`.
  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text, bool add_special_tokens = true,
                                                 std::size_t token_limit = SIZE_MAX) const;

  // Always UTF-8. For generated tokens use StreamDecoder, which keeps a continuation's leading space.
  [[nodiscard]] std::string decode(std::span<const std::int32_t> ids, bool skip_special_tokens = true) const;

  // What the token stands for in mid-text: maybe part of a character, so not always UTF-8.
  // Empty for an id that has no token, since a model's vocabulary is often padded.
  [[nodiscard]] std::string_view token_bytes(std::int32_t id) const;

  // By its spelling in tokenizer.json, such as "<|im_end|>".
  [[nodiscard]] std::optional<std::int32_t> find_token(std::string_view spelling) const;

  // The largest id plus one.
  [[nodiscard]] int size() const;

 private:
  friend class StreamDecoder;
  std::shared_ptr<const tokenizing::Parts> parts_;
};

}  // namespace yoke
