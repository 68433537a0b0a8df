#include "runtime/hub/remote.h"

#include <algorithm>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/strings.h"
#include "runtime/hub/environment.h"

namespace yoke::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kRetries = 5;

std::optional<RemoteFile> describe(const std::string& name, const Response& response) {
  RemoteFile file{name, response.header("x-repo-commit"),
                  response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"),
                  response.number("x-linked-size")};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  // Some mirrors answer every HEAD with a length of 0.
  if (!file.size && response.status == 200 && response.number("content-length") > 0U) {
    file.size = response.number("content-length");
  }
  if (!is_commit_hash(file.commit) || file.etag.empty()) return std::nullopt;
  return file;
}

std::string cause_of(const Response& response) {
  return response.failure.empty() ? fmt::format("HTTP {}", response.status) : response.failure;
}

// In seconds, from `RateLimit: "resolvers";r=0;t=55` or `Retry-After: 55`.
std::optional<std::uint64_t> wait_asked_for(const Response& response) {
  const auto reset = response.number("ratelimit", "t=");
  const bool is_used_up = response.status == 429 && response.number("ratelimit", "r=") == 0U;
  return is_used_up && reset ? reset : response.number("retry-after");
}

}  // namespace

bool is_commit_hash(std::string_view text) { return text.size() == kSha1Digits && is_content_hash(text); }

bool is_content_hash(std::string_view etag) {
  return (etag.size() == kSha1Digits || etag.size() == kSha256Digits) &&
         etag.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Remote::Remote(std::string repository, Progress& progress)
    : repository_(std::move(repository)),
      endpoint_(endpoint()),
      token_(access_token()),
      progress_(progress),
      http_(token_, progress) {}

std::string Remote::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, join(split(revision, '/'), "%2F"), name);
}

void Remote::fail(const Response& response, const std::string& name) const {
  const std::string host = endpoint_.substr(endpoint_.rfind('@') + 1);  // Leaves out a password.
  if (response.status == 401 || response.status == 403) {
    throw InputError(fmt::format(
        "model `{}` is not a folder, and {} refuses it (HTTP {}): check the name, and for a gated or private model {}",
        repository_, host, response.status,
        token_.empty() ? "set HF_TOKEN" : "check that your token is valid and has been granted access"));
  }
  throw RunError(fmt::format("cannot download {} of `{}` from {}: {}", name, repository_, host, cause_of(response)));
}

void Remote::pause_after(const Response& response, const std::string& name, int failures) {
  if (!response.is_transient_failure() || failures > kRetries) fail(response, name);
  const auto asked = wait_asked_for(response);
  if (asked && *asked >= static_cast<std::uint64_t>(kLongestPause.count())) {
    fail({.failure = fmt::format("HTTP {}, and it asks for a wait of {} s", response.status, *asked)}, name);
  }
  // No failure is counted for a transfer that broke off after making progress.
  const std::chrono::seconds pause(asked ? static_cast<int>(*asked) + 1 : std::min((1 << failures) / 2, 8));
  log::info("{}: {}; trying again in {} s", name, cause_of(response), pause.count());
  for (auto waited = 0ms; waited <= pause; waited += 100ms) {
    progress_.advance();  // The tries are few, so their own error is the one to report.
    progress_.throw_if_failed();
    std::this_thread::sleep_for(100ms);
  }
}

Lookup Remote::find(const std::string& revision, const std::string& name, bool patient) {
  const auto ask = [&] { return http_.head(url_of(revision, name), patient ? etag_timeout() : 3s); };
  Response response = ask();
  for (int failures = 1; patient && response.is_transient_failure(); ++failures) {
    pause_after(response, name, failures);
    response = ask();
  }
  const std::string commit = response.header("x-repo-commit");
  if (is_commit_hash(revision) && is_commit_hash(commit) && commit != revision) {
    fail({.failure = fmt::format("the reply is about commit {}, not {}", commit, revision)}, name);
  }
  const std::string code = response.header("x-error-code");
  // A 404 that follows the hub's description of the file, or that is about the model, does not say that it has none.
  const bool is_about_other =
      response.headers.contains("x-linked-etag") || (!code.empty() && code != "EntryNotFound" && name != kConfigFile);
  if (response.status == 404 && !is_about_other)
    return {.is_surely_absent = code == "EntryNotFound" && commit == revision};
  if (!response.failure.empty() || response.status >= 400) fail(response, name);
  if (auto file = describe(name, response)) return {std::move(file)};
  fail({.failure = "the reply lacks a valid X-Repo-Commit or ETag; is HF_ENDPOINT a Hugging Face hub?"}, name);
}

std::uint64_t Remote::download(const RemoteFile& file, std::uint64_t offset, const HttpClient::Receiver& receive) {
  for (int failures = 0; offset != file.size;) {
    const std::uint64_t before = offset;
    Response response =
        http_.get(url_of(file.commit, file.name), offset, file.size, [&](std::uint64_t at, std::string_view bytes) {
          offset = at + bytes.size();
          if (file.size && offset > *file.size)
            fail({.failure = "the server sent more than the file's size"}, file.name);
          receive(at, bytes);
        });
    const bool ended_well = response.status / 100 == 2 && response.failure.empty();
    if (file.size ? offset == *file.size : ended_well) break;
    if (ended_well) response.failure = "the transfer ended early";
    failures = offset > before ? 0 : failures + 1;
    pause_after(response, file.name, failures);
  }
  return offset;
}

}  // namespace yoke::hub
