#include "launcher/placement.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "launcher/host_list.h"
#include "runtime/base/strings.h"

namespace yoke::launcher {
namespace {

using Slots = std::map<std::string, int>;

int gpus_of(const Host& host) { return host.is_alias ? 0 : static_cast<int>(host.report.gpus.visible.size()); }

std::int64_t total(const Slots& slots) {
  return std::accumulate(slots.begin(), slots.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& entry) { return sum + entry.second; });
}

// 0 without -np.
int ranks_asked(const Context& context) {
  const Option* count = context.find("np");
  return count != nullptr ? to_count(count->values[0]).value_or(0) : 0;
}

// The slots that the hosts of a context have once GPUs stand in for those not given.
Slots slots_of(const Context& context, const Slots& gpus) {
  Slots slots;
  for (const ListedHost& host : listed_hosts(context).value_or(std::vector<ListedHost>())) {
    slots[host.name] = host.slots.value_or(gpus.contains(host.name) ? gpus.at(host.name) : 0);
  }
  return slots;
}

bool ranks_fit(const CommandLine& line, const Slots& gpus) {
  const bool may_oversubscribe = line.has({"oversubscribe"});
  Slots pool;
  std::int64_t ranks = 0;
  for (const Context& context : line.contexts) {
    Slots own = slots_of(context, gpus);
    if (!own.empty() && (total(own) == 0 || (ranks_asked(context) > total(own) && !may_oversubscribe))) return false;
    pool.merge(own);
    ranks += ranks_asked(context);
  }
  return may_oversubscribe || ranks <= total(pool.empty() ? gpus : pool);
}

// A --host list only picks from the hostfile beside it, whose slots still hold.
void inherit_hostfile_slots(Context& context) {
  const Option* hostfile = context.find("hostfile");
  if (hostfile == nullptr) return;
  Slots given;
  for (const ListedHost& host : listed_hosts(*hostfile).value_or(std::vector<ListedHost>())) {
    if (host.slots) given[host.name] = *host.slots;
  }
  for (Option& option : context.options) {
    if (option.name == "host") fill_in_slots(option, given);
  }
}

void fill_in_lists(CommandLine& line, const Slots& gpus) {
  for (Context& context : line.contexts) {
    for (Option& option : context.options) {
      if (option.is_one_of({"host", "hostfile"})) fill_in_slots(option, gpus);
    }
    std::erase_if(context.options, [](const Option& option) { return option.typed == Words{"--host", ""}; });
  }
}

// For hosts that the line does not name: the launching host, a scheduler's, or the default hostfile's.
void name_hosts(CommandLine& line, const Cluster& cluster) {
  const int first = gpus_of(cluster.hosts.front());
  if (!cluster.is_local && line.contexts.size() == 1 &&
      std::ranges::all_of(cluster.hosts, [&](const Host& host) { return gpus_of(host) == first; })) {
    // This needs no host names, which a scheduler may spell in its own way.
    line.add("--map-by", {fmt::format("ppr:{}:node", first)});
    return;
  }
  Words items;
  for (const Host& host : cluster.hosts) {
    if (gpus_of(host) > 0) items.push_back(fmt::format("{}:{}", host.name, gpus_of(host)));
  }
  for (Context& context : line.contexts) context.options.push_back(make_option("--host", {join(items, ",")}));
}

}  // namespace

void use_gpus_as_slots(CommandLine& line, const Cluster& cluster) {
  Slots gpus;
  for (const Host& host : cluster.hosts) gpus[host.name] = gpus_of(host);
  const bool understood =
      std::ranges::all_of(line.contexts, [](const Context& context) { return listed_hosts(context).has_value(); });
  if (total(gpus) == 0 || !understood || line.chooses_mapping() || cluster.scheduler == Scheduler::gave_slots) return;

  CommandLine placed = line;
  for (Context& context : placed.contexts) inherit_hostfile_slots(context);
  if (!ranks_fit(placed, gpus)) return;
  const bool names_hosts = placed.has({"host", "hostfile"});
  if (names_hosts) {
    fill_in_lists(placed, gpus);
  } else {
    name_hosts(placed, cluster);
  }
  // Slots that come from elsewhere cannot be raised, only passed.
  const bool foreign_slots = cluster.scheduler != Scheduler::none || (!names_hosts && !cluster.is_local);
  if (foreign_slots && !placed.has({"oversubscribe", "nooversubscribe"})) placed.add("--oversubscribe");
  line = std::move(placed);
}

std::vector<int> share_of_cores(const std::vector<Core>& cores, std::vector<std::vector<int>> nearby, int rank) {
  if (std::ranges::any_of(nearby, [](const std::vector<int>& indices) { return indices.empty(); })) {
    std::vector<int> all(cores.size());
    std::iota(all.begin(), all.end(), 0);
    std::ranges::fill(nearby, all);
  }
  const std::vector<int>& mine = nearby.at(rank);
  const std::ptrdiff_t sharers = std::ranges::count(nearby, mine);
  const std::ptrdiff_t turn = std::count(nearby.begin(), nearby.begin() + rank, mine);
  const std::ptrdiff_t count = std::ssize(mine);
  const std::ptrdiff_t begin = sharers > count ? 0 : turn * count / sharers;
  const std::ptrdiff_t end = sharers > count ? count : (turn + 1) * count / sharers;
  std::vector<int> threads;
  for (std::ptrdiff_t i = begin; i < end; ++i) std::ranges::copy(cores.at(mine[i]), std::back_inserter(threads));
  std::ranges::sort(threads);
  return threads;
}

}  // namespace yoke::launcher
