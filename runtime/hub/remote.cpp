#include "runtime/hub/remote.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/hub/environment.h"

namespace yoke::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kTries = 5;

std::string first_header(const Response& response, const char* preferred, const char* other) {
  return response.header(response.headers.contains(preferred) ? preferred : other);
}

std::optional<RemoteFile> describe(const std::string& name, const Response& response) {
  RemoteFile file{name, response.header("x-repo-commit"), first_header(response, "x-linked-etag", "etag"), 0};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = first_header(response, "x-linked-size", "content-length");
  const bool has_size = std::from_chars(size.data(), size.data() + size.size(), file.size).ec == std::errc();
  if (!has_size || !is_commit_hash(file.commit) || !is_plain_name(file.etag)) return std::nullopt;
  return file;
}

}  // namespace

bool is_commit_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_plain_name(std::string_view text) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !text.empty() && text.size() <= 128 && text[0] != '.' && std::all_of(text.begin(), text.end(), allowed);
}

Remote::Remote(std::string repository, Progress& progress)
    : repository_(std::move(repository)),
      endpoint_(endpoint()),
      token_(access_token()),
      progress_(progress),
      http_(token_, progress) {}

std::string Remote::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, escape_url(revision, false),
                     escape_url(name, true));
}

void Remote::fail(const Response& response, const std::string& name) const {
  const std::string host = endpoint_.substr(endpoint_.rfind('@') + 1);  // Leaves out a password.
  if (response.status == 401 || response.status == 403) {
    throw InputError(fmt::format(
        "model `{}` is not a folder, and {} refuses it (HTTP {}): check the name, and for a gated or private model {}",
        repository_, host, response.status,
        token_.empty() ? "set HF_TOKEN" : "check that your token is valid and has been granted access"));
  }
  throw RunError(fmt::format("cannot download {} of `{}` from {}: {}", name, repository_, host,
                             response.failure.empty() ? fmt::format("HTTP {}", response.status) : response.failure));
}

void Remote::pause_after(int failures) {
  // The tries are few and each has a deadline, so their own error is the one to report.
  progress_.advance();
  for (int i = 0; i < 1 << failures; ++i) {
    progress_.throw_if_failed();
    std::this_thread::sleep_for(100ms);
  }
}

std::optional<RemoteFile> Remote::find(const std::string& revision, const std::string& name, bool patient) {
  for (int tries = 1;; ++tries) {
    Response response = http_.head(url_of(revision, name), patient ? 30s : 3s);
    progress_.advance();
    if (response.is_transient_failure() && patient && tries < kTries) {
      pause_after(tries);
      continue;
    }
    if (response.status == 404) return std::nullopt;
    if (!response.failure.empty() || response.status >= 400) fail(response, name);
    if (auto file = describe(name, response)) return file;
    response.failure = "the reply lacks a valid X-Repo-Commit, ETag or size; is HF_ENDPOINT a Hugging Face hub?";
    fail(response, name);
  }
}

void Remote::download(const RemoteFile& file, std::uint64_t offset, const HttpClient::Receiver& receive) {
  for (int failures = 0; offset < file.size;) {
    const std::uint64_t before = offset;
    Response response =
        http_.get(url_of(file.commit, file.name), offset, [&](std::uint64_t at, std::string_view bytes) {
          if (at + bytes.size() > file.size) fail({.failure = "the server sent more than the file's size"}, file.name);
          receive(at, bytes);
          offset = std::max(offset, at + bytes.size());
        });
    if (offset == file.size) return;
    if (response.status / 100 == 2 && response.failure.empty()) response.failure = "the transfer ended early";
    failures = offset > before ? 0 : failures + 1;
    if (!response.is_transient_failure() || failures == kTries) fail(response, file.name);
    log::debug("resuming {} at byte {}", file.name, offset);
    pause_after(failures);
  }
}

}  // namespace yoke::hub
