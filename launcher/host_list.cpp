#include "launcher/host_list.h"

#include <algorithm>

#include "runtime/base/strings.h"

namespace yoke::launcher {
namespace {

constexpr int kMostSlots = 1 << 20;

struct Entry {
  ListedHost host;
  std::string text;  // One line of a hostfile, or one item of --host.
};

// "name [slots=4] [max_slots=8] [port=22]", where the name may start with "user@".
Entry read_hostfile_line(const Words& words) {
  Entry entry{{words[0].substr(words[0].find('@') + 1)}, join(words, " ")};
  std::string spaced = entry.text;
  std::ranges::replace(spaced, '=', ' ');
  Words tokens = split(spaced, ' ');
  std::erase(tokens, "");
  for (std::size_t i = 1; i + 1 < tokens.size(); ++i) {
    const bool is_limit = tokens[i].find("max") != std::string::npos;
    const bool is_count = tokens[i] == "slots" || tokens[i] == "cpu" || tokens[i] == "count";
    if (is_count || (is_limit && !entry.host.slots)) entry.host.slots = to_count(tokens[i + 1]).value_or(kMostSlots);
  }
  return entry;
}

// "name", "name:4", or "name:*" for as many slots as cores.
Entry read_host_item(const std::string& item) {
  const std::size_t colon = item.find(':');
  if (colon == std::string::npos) return {{item}, item};
  return {{item.substr(0, colon), to_count(item.substr(colon + 1)).value_or(kMostSlots)}, item};
}

std::vector<Entry> read_entries(const Option& option) {
  std::vector<Entry> entries;
  if (option.file_text) {
    for (const Words& words : lines_of_words(*option.file_text)) entries.push_back(read_hostfile_line(words));
  } else if (option.name == "host" && !option.values.empty()) {
    for (const std::string& item : split(option.values[0], ',')) {
      if (!item.empty()) entries.push_back(read_host_item(item));
    }
  }
  return entries;
}

std::optional<std::vector<ListedHost>> merge(const std::vector<Entry>& entries) {
  std::vector<ListedHost> hosts;
  std::map<std::string, std::size_t> positions;
  for (const Entry& entry : entries) {
    const bool is_relative = entry.text.find_first_of("+^!-[") == 0 || entry.text.starts_with("rank ");
    if (is_relative || entry.host.name.empty() || std::ranges::count(entry.text, ':') > 1) return std::nullopt;
    const auto [position, is_new] = positions.emplace(entry.host.name, hosts.size());
    if (is_new) {
      hosts.push_back(entry.host);
    } else {
      std::optional<int>& slots = hosts[position->second].slots;
      slots = std::min(slots.value_or(1), kMostSlots) + std::min(entry.host.slots.value_or(1), kMostSlots);
    }
  }
  return hosts.empty() ? std::nullopt : std::optional(hosts);
}

}  // namespace

std::optional<std::vector<ListedHost>> listed_hosts(const Option& option) { return merge(read_entries(option)); }

std::optional<std::vector<ListedHost>> listed_hosts(const Context& context) {
  if (context.find("host") == nullptr) {
    const Option* hostfile = context.find("hostfile");
    return hostfile != nullptr ? listed_hosts(*hostfile) : std::vector<ListedHost>();
  }
  std::vector<Entry> entries;
  for (const Option& option : context.options) {
    if (option.name == "host") std::ranges::move(read_entries(option), std::back_inserter(entries));
  }
  return merge(entries);
}

void fill_in_slots(Option& option, const std::map<std::string, int>& slots) {
  std::map<std::string, int> missing;
  for (const ListedHost& host : listed_hosts(option).value_or(std::vector<ListedHost>())) {
    if (!host.slots && slots.contains(host.name)) missing[host.name] = slots.at(host.name);
  }
  if (missing.empty()) return;
  Words texts;
  for (const Entry& entry : read_entries(option)) {
    const auto found = missing.find(entry.host.name);
    if (found == missing.end()) {
      texts.push_back(entry.text);
    } else if (found->second > 0) {
      texts.push_back(entry.text + (option.file_text ? " slots=" : ":") + std::to_string(found->second));
    }
  }
  if (option.file_text) {
    option.file_text = join(texts, "\n") + "\n";
    option.edited = true;
  } else {
    option = make_option("--host", {join(texts, ",")});
  }
}

}  // namespace yoke::launcher
