#pragma once
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/progress.h"

namespace yoke::hub {

struct Response {
  int status = 0;
  std::string failure;                         // Why the transfer broke off, if it did.
  std::map<std::string, std::string> headers;  // Lower-case names. The hub's own x-* headers outlast redirects.

  [[nodiscard]] std::string header(const std::string& name) const;
  // The number that follows `prefix` in a header.
  [[nodiscard]] std::optional<std::uint64_t> number(const std::string& name, std::string_view prefix = {}) const;
  [[nodiscard]] bool is_transient_failure() const {
    return !failure.empty() || status == 408 || status == 429 || status >= 500;
  }
};

// Keeps its connection between requests. Follows redirects, and shows the token to the first host only.
// Each request has a deadline of its own, so waiting for one counts as progress.
class HttpClient {
 public:
  HttpClient(std::string token, Progress& progress);

  // Stops at a redirect that describes the file, since the storage behind it need not answer HEAD.
  Response head(const std::string& url, std::chrono::seconds timeout);

  // Asks for the bytes from `offset` on. `receive` gets each block with its position in the file, and none before
  // `offset` even if the server ignores ranges. A reply that states a size other than `size` is a failure.
  using Receiver = std::function<void(std::uint64_t position, std::string_view bytes)>;
  Response get(const std::string& url, std::uint64_t offset, std::optional<std::uint64_t> size,
               const Receiver& receive);

 private:
  struct Transfer;
  Response perform(const std::string& url, Transfer& transfer);

  std::string token_;
  Progress& progress_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace yoke::hub
