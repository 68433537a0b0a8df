#include "runtime/hub/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/strings.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;

// The first that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return {};
}

fs::path user_home() {
  if (const std::string home = variable({"HOME"}); !home.empty()) return home;
  if (const passwd* user = ::getpwuid(::getuid())) return user->pw_dir;
  throw InputError("there is no home folder for the model cache; set HF_HOME");
}

fs::path path_variable(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  return value.starts_with("~/") ? user_home() / value.substr(2) : fs::path(value);
}

fs::path hub_home() {
  if (fs::path home = path_variable({"HF_HOME"}); !home.empty()) return home;
  const fs::path caches = path_variable({"XDG_CACHE_HOME"});
  return (caches.empty() ? user_home() / ".cache" : caches) / "huggingface";
}

}  // namespace

fs::path cache_folder() {
  const fs::path folder = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  return folder.empty() ? hub_home() / "hub" : folder;
}

std::string endpoint() {
  const std::string url = variable({"HF_ENDPOINT"});
  return url.empty() ? "https://huggingface.co" : url.substr(0, url.find_last_not_of('/') + 1);
}

bool is_offline() {
  const std::string value = lower_case(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string access_token() {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    fs::path file = path_variable({"HF_TOKEN_PATH"});
    if (file.empty()) file = hub_home() / "token";
    // In a shared HF_HOME the file may be another user's.
    if (::access(file.c_str(), R_OK) == 0) token = read_file(file, 4096);
  }
  token = std::string(trimmed(token));
  if (std::any_of(token.begin(), token.end(), [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    throw InputError("the Hugging Face token (HF_TOKEN or the token file) must be one word of ASCII");
  }
  return token;
}

std::string certificate_bundle() { return variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}); }

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

}  // namespace yoke::hub
