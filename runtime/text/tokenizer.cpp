#include "runtime/text/tokenizer.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/text/stream_decoder.h"
#include "runtime/text/tokenizing/configured_tokens.h"
#include "runtime/text/tokenizing/parts.h"
#include "runtime/text/utf8.h"

namespace yoke {

using tokenizing::Piece;
using tokenizing::PieceSink;

// Keeps every index into a text within 32 bits, however it grows on the way.
constexpr std::size_t kMaxTextBytes = std::size_t{64} << 20;

std::string tokenizing::Parts::normalize(std::string_view text) const {
  std::string normalized(text);
  for (const Normalizer& normalizer : normalizers) {
    normalized = normalizer(normalized);
    if (normalized.size() > 8 * text.size() + 64) throw InputError("the tokenizer's normalizer inflates text too much");
  }
  return normalized;
}

Tokenizer::Tokenizer(const Json& description)
    : parts_(std::make_shared<const tokenizing::Parts>(tokenizing::read_parts(description))) {}

std::optional<Tokenizer> Tokenizer::load(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "tokenizer.json";
  if (!std::filesystem::exists(std::filesystem::symlink_status(file))) return std::nullopt;
  Json description = read_json_object(file);
  tokenizing::add_configured_tokens(folder / "tokenizer_config.json", description);
  try {
    return Tokenizer(description);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                            std::size_t token_limit) const {
  if (text.size() > kMaxTextBytes) {
    throw InputError(fmt::format("the text has {} bytes, over the limit of {}", text.size(), kMaxTextBytes));
  }
  if (const std::size_t valid = utf8::valid_prefix(text); valid < text.size()) {
    throw InputError(fmt::format("the text is not valid UTF-8 at byte {}", valid + 1));
  }
  const tokenizing::Parts& parts = *parts_;
  std::vector<std::int32_t> ids;
  PieceSink encode_piece = [&](Piece word) {
    if (ids.size() + word.text.size() / parts.model.longest_token() > token_limit) {
      throw TextTooLong(fmt::format("the prompt has over {} tokens", token_limit));
    }
    parts.model.encode(word.text, ids);
  };
  for (auto step = parts.pre_tokenizers.rbegin(); step != parts.pre_tokenizers.rend(); ++step) {
    encode_piece = [step, next = std::move(encode_piece)](Piece piece) { (*step)(piece, next); };
  }
  if (add_special_tokens) ids = parts.ids_before;
  parts.raw_added_tokens.split({text, true}, ids, [&](Piece raw) {
    parts.normalized_added_tokens.split({parts.normalize(raw.text), raw.starts_input}, ids, encode_piece);
  });
  if (add_special_tokens) ids.insert(ids.end(), parts.ids_after.begin(), parts.ids_after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, bool skip_special_tokens) const {
  StreamDecoder decoder(*this, {}, skip_special_tokens);
  std::string text;
  for (const std::int32_t id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

std::string_view Tokenizer::token_bytes(std::int32_t id) const {
  return id >= 0 && id < size() ? parts_->tokens[id].bytes : std::string_view();
}

std::optional<std::int32_t> Tokenizer::find_token(std::string_view spelling) const {
  const auto added = parts_->added_ids.find(std::string(spelling));
  return added == parts_->added_ids.end() ? parts_->model.find(spelling) : added->second;
}

int Tokenizer::size() const { return static_cast<int>(parts_->tokens.size()); }

}  // namespace yoke
