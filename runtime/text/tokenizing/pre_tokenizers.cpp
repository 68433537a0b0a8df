#include "runtime/text/tokenizing/pre_tokenizers.h"

#include <array>
#include <utility>

#include "runtime/text/utf8.h"

namespace yoke::tokenizing {
namespace {

// Printable Latin-1 bytes stand for themselves. The other 68 take the code points from 256 on.
struct ByteAlphabet {
  std::array<std::int16_t, 256> code_of_byte{};
  std::array<std::int16_t, 256 + 68> byte_of_code{};

  constexpr ByteAlphabet() {
    byte_of_code.fill(-1);
    std::int16_t next = 256;
    for (std::int16_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      code_of_byte[byte] = printable ? byte : next++;
      byte_of_code[code_of_byte[byte]] = byte;
    }
  }
};

constexpr ByteAlphabet kAlphabet;

}  // namespace

PreTokenizer split_by(Pattern pattern, Keep keep) {
  return [pattern = std::move(pattern), keep](Piece piece, const PieceSink& emit) {
    pattern.split(piece.text, [&](std::string_view part, bool is_match) {
      if (keep == Keep::all || is_match == (keep == Keep::matches)) {
        emit({part, piece.starts_input && part.data() == piece.text.data()});
      }
    });
  };
}

PreTokenizer add_leading_space() {
  return [](Piece piece, const PieceSink& emit) {
    emit({std::string(piece.text.starts_with(' ') ? "" : " ").append(piece.text), piece.starts_input});
  };
}

PreTokenizer spell_bytes() {
  return [](Piece piece, const PieceSink& emit) {
    std::string spelling;
    for (const unsigned char byte : piece.text) utf8::append(spelling, kAlphabet.code_of_byte[byte]);
    emit({spelling, piece.starts_input});
  };
}

std::optional<std::string> unspell_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto [code, size] = utf8::first(spelling);
    if (code < 0 || code >= std::ssize(kAlphabet.byte_of_code) || kAlphabet.byte_of_code[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of_code[code]);
    spelling.remove_prefix(size);
  }
  return bytes;
}

PreTokenizer mark_spaces(std::string mark, Prepend prepend, bool split) {
  return [mark = std::move(mark), prepend, split](Piece piece, const PieceSink& emit) {
    std::string marked = utf8::replace_all(piece.text, " ", mark);
    const bool wants_mark = prepend == Prepend::always || (prepend == Prepend::first && piece.starts_input);
    if (wants_mark && !marked.starts_with(mark)) marked.insert(0, mark);
    for (std::size_t start = 0; start < marked.size();) {
      const std::size_t end = split ? marked.find(mark, start + 1) : std::string::npos;
      emit({std::string_view(marked).substr(start, end - start), piece.starts_input && start == 0});
      start = end;
    }
  };
}

}  // namespace yoke::tokenizing
