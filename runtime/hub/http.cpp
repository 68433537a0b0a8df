#include "runtime/hub/http.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <exception>

#include "runtime/base/error.h"
#include "runtime/base/strings.h"
#include "runtime/hub/environment.h"

namespace yoke::hub {

constexpr long kConnectSeconds = 10;

// One request's state, and libcurl's callbacks. No exception may pass through libcurl.
struct HttpClient::Transfer {
  Progress& progress;
  const Receiver* receive = nullptr;  // Null for HEAD.
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size;
  std::uint64_t position = 0;
  Response response;
  bool has_enough = false;
  std::exception_ptr error;

  template <class Action>
  bool guarded(Action action) noexcept {
    try {
      action();
    } catch (...) {
      error = std::current_exception();
    }
    return !error && !has_enough;
  }

  void read_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response.status =
          static_cast<int>(std::strtol(std::string(line.substr(line.find(' ') + 1)).c_str(), nullptr, 10));
      std::erase_if(response.headers, [](const auto& header) { return !header.first.starts_with("x-"); });
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      response.headers.emplace(lower_case(std::string(line.substr(0, colon))), trimmed(line.substr(colon + 1)));
    } else if (receive == nullptr) {
      const bool leads_to_storage =
          response.headers.contains("x-linked-etag") && response.header("location").starts_with("http");
      has_enough = response.status / 100 == 3 && (response.headers.contains("x-linked-size") || leads_to_storage);
    } else if (response.status / 100 == 2) {
      start_body();
    }
  }

  // A login page or a proxy's complaint may come with status 200.
  void start_body() {
    const bool is_part = response.status == 206;
    position = is_part ? response.number("content-range", "bytes ").value_or(offset) : 0;
    const auto stated = is_part ? response.number("content-range", "/") : response.number("content-length");
    has_enough = position > offset || (stated && size && stated != size);
    if (has_enough) response.failure = "the reply has another size or range than the file that was asked for";
  }

  void read_body(std::string_view bytes) {
    if (receive == nullptr || response.status / 100 != 2) return;
    const std::uint64_t skipped = position < offset ? std::min<std::uint64_t>(offset - position, bytes.size()) : 0;
    if (skipped < bytes.size()) (*receive)(position + skipped, bytes.substr(skipped));
    position += bytes.size();
  }

  template <void (Transfer::*Read)(std::string_view)>
  static std::size_t on_data(const char* data, std::size_t /*one*/, std::size_t size, Transfer* self) {
    return self->guarded([&] { (self->*Read)({data, size}); }) ? size : size + 1;
  }

  static int on_tick(Transfer* self, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
                     curl_off_t /*unused*/) {
    self->progress.advance();
    return self->guarded([&] { self->progress.throw_if_failed(); }) ? 0 : 1;
  }
};

std::string Response::header(const std::string& name) const {
  const auto entry = headers.find(name);
  return entry == headers.end() ? "" : entry->second;
}

std::optional<std::uint64_t> Response::number(const std::string& name, std::string_view prefix) const {
  const std::string text = header(name);
  const std::size_t at = text.find(prefix);
  std::uint64_t value = 0;
  if (at == std::string::npos) return std::nullopt;
  if (std::from_chars(&text[at + prefix.size()], &text[text.size()], value).ec != std::errc()) return std::nullopt;
  return value;
}

HttpClient::HttpClient(std::string token, Progress& progress)
    : token_(std::move(token)), progress_(progress), curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw RunError("libcurl did not start");
}

Response HttpClient::head(const std::string& url, std::chrono::seconds timeout) {
  curl_easy_setopt(curl_.get(), CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_TIMEOUT, static_cast<long>(timeout.count()));
  Transfer transfer{progress_};
  return perform(url, transfer);
}

Response HttpClient::get(const std::string& url, std::uint64_t offset, std::optional<std::uint64_t> size,
                         const Receiver& receive) {
  if (offset > 0) curl_easy_setopt(curl_.get(), CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  curl_easy_setopt(curl_.get(), CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl_.get(), CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_LOW_SPEED_TIME, static_cast<long>(download_timeout().count()));
  Transfer transfer{progress_, &receive, offset, size};
  return perform(url, transfer);
}

Response HttpClient::perform(const std::string& url, Transfer& transfer) {
  CURL* curl = curl_.get();
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, user_agent().c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Transfer::on_data<&Transfer::read_header>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::on_data<&Transfer::read_body>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Transfer::on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (const std::string bundle = certificate_bundle(); !bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());
  }
  if (const std::string folder = certificate_folder(); !folder.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
  // libcurl drops this header when a redirect changes the host, port or scheme.
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      token_.empty() ? nullptr : curl_slist_append(nullptr, ("Authorization: Bearer " + token_).c_str()),
      curl_slist_free_all);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());

  const CURLcode outcome = curl_easy_perform(curl);
  curl_easy_reset(curl);  // The next request starts afresh, with no pointers into this frame.
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (outcome != CURLE_OK && !transfer.has_enough) {
    transfer.response.failure = detail[0] != '\0' ? detail.data() : curl_easy_strerror(outcome);
  }
  return std::move(transfer.response);
}

}  // namespace yoke::hub
