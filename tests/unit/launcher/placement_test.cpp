#include "launcher/placement.h"

#include "launcher/host_list.h"
#include "runtime/base/strings.h"
#include "tests/support/catch.h"

using namespace yoke;
using namespace yoke::launcher;

namespace {

Cluster cluster_of(const std::map<std::string, int>& gpus, Scheduler scheduler = Scheduler::none) {
  Cluster cluster{.scheduler = scheduler};
  for (const auto& [name, count] : gpus) {
    cluster.hosts.push_back({name, {.gpus = {.visible = std::vector<Gpu>(count)}}});
  }
  return cluster;
}

// The first program's options after placement.
std::string placed(const std::string& arguments, const Cluster& cluster) {
  CommandLine line = parse_command_line(split(arguments, ' '));
  use_gpus_as_slots(line, cluster);
  Words words;
  for (const Option& option : line.contexts[0].options) words.push_back(join(option.typed, " "));
  return join(words, " ");
}

}  // namespace

TEST_CASE("yokerun's options end where a program begins") {
  const CommandLine line =
      parse_command_line(split("--grace=2.5 --mca a --dry-run -np 1 p --iface x : --share-gpu -N 2 q", ' '));
  CHECK(line.grace.count() == 2.5);
  CHECK(line.share_gpu);
  CHECK_FALSE(line.dry_run);
  CHECK(line.iface.empty());
  CHECK(line.mca("a") == "--dry-run");
  CHECK(line.contexts.at(0).program == Words{"p", "--iface", "x"});
  CHECK(line.contexts.at(1).program == Words{"q"});
}

TEST_CASE("GPUs become slots only where the user gave none") {
  const Cluster cluster = cluster_of({{"a", 8}, {"b", 4}, {"c", 0}});
  CHECK(placed("-H a,b -np 12 p", cluster) == "--host a:8,b:4 -np 12");
  CHECK(placed("-H c -H a p", cluster) == "--host a:8");
  CHECK(placed("-H a:2,b,c:1 p", cluster) == "--host a:2,b:4,c:1");
  CHECK(placed("-H a,b -np 13 --oversubscribe p", cluster) == "--host a:8,b:4 -np 13 --oversubscribe");
  const std::string unchanged = GENERATE("-H a,b -np 13", "-H a,a", "-H a,b --map-by node", "-H a,b -N 2", "-H c",
                                         "-H +n0", "-H a --mca rmaps seq");
  CHECK(placed(unchanged + " p", cluster) == unchanged);
}

TEST_CASE("a scheduler's hosts get a rank for each GPU, unless it was asked for a task count") {
  CHECK(placed("p", cluster_of({{"a", 4}, {"b", 4}}, Scheduler::gave_hosts)) == "--map-by ppr:4:node --oversubscribe");
  CHECK(placed("p", cluster_of({{"a", 4}, {"b", 1}}, Scheduler::gave_hosts)) == "--host a:4,b:1 --oversubscribe");
  CHECK(placed("p", cluster_of({{"a", 4}}, Scheduler::gave_slots)).empty());
}

TEST_CASE("a hostfile keeps all that it says") {
  Option hostfile = make_option("--hostfile", {"hosts"});
  hostfile.file_text = "me@a port=2222\nb slots = 2\nc max_slots=3\nd\n";
  fill_in_slots(hostfile, {{"a", 8}, {"b", 8}, {"c", 8}, {"d", 0}});
  CHECK(hostfile.file_text == "me@a port=2222 slots=8\nb slots = 2\nc max_slots=3\n");
}

TEST_CASE("ranks divide the cores nearest their GPUs") {
  using Threads = std::vector<int>;
  const std::vector<Core> cores{{0, 6}, {1, 7}, {2, 8}, {3, 9}, {4, 10}, {5, 11}};
  const std::vector<int> left{0, 1, 2};
  const std::vector<int> right{3, 4, 5};
  CHECK(share_of_cores(cores, {right, left, right}, 0) == Threads{3, 9});
  CHECK(share_of_cores(cores, {right, left, right}, 1) == Threads{0, 1, 2, 6, 7, 8});
  CHECK(share_of_cores(cores, {right, left, right}, 2) == Threads{4, 5, 10, 11});
  CHECK(share_of_cores(cores, {left, left, left, left}, 3) == Threads{0, 1, 2, 6, 7, 8});
  CHECK(share_of_cores(cores, {right, {}}, 0) == Threads{0, 1, 2, 6, 7, 8});
  CHECK(share_of_cores(cores, {right, {}}, 1) == Threads{3, 4, 5, 9, 10, 11});
}
