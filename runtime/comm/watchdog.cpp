#include "runtime/comm/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <utility>

#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/comm/gather.h"
#include "runtime/comm/mpi_group.h"
#include "runtime/comm/stop_signal.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kTick{0.05};
constexpr Seconds kHurriedTick{0.001};
constexpr Seconds kLongestTick{0.5};  // A longer gap means that this process was suspended.
constexpr Seconds kWaitForVerdict{8};
constexpr Seconds kExitAfterVerdict{4};
// A larger job beats less often, so that a judge has about as much to do, until the beats are this many ticks apart.
constexpr int kRanksPerTick = 8;
constexpr int kMostTicksPerBeat = 10;
constexpr double kWaitForSpeaker = 3;
constexpr double kWaitForDelivery = 0.3;

// Many threads do this all the time, and reading first keeps them from fighting over the cache line.
void set_flag(std::atomic<bool>& flag) {
  if (!flag.load(std::memory_order_relaxed)) flag.store(true, std::memory_order_relaxed);
}

// Equal for processes that see each other's ids. Empty where that cannot be told.
std::string process_id_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : host_name() + boot + space;
}

}  // namespace

Watchdog::Watchdog(const Communicator* world, Seconds timeout, HardExit* hard_exit)
    : rank_(world != nullptr ? world->rank() : 0), timeout_(timeout.count()), hard_exit_(hard_exit) {
  if (world != nullptr) {
    introduce(*world);
  } else {
    views_.push_back({.host = host_name()});
  }
  for (const RankView& view : views_) hosts_.push_back(view.host);
  if (hard_exit_ != nullptr) hard_exit_->leave_signals_alone();
  thread_ = std::thread([this] { watch(); });
}

Watchdog::~Watchdog() { stop(); }

void Watchdog::introduce(const Communicator& world) {
  TimeLimit limit(Seconds(timeout_) + kWaitForVerdict);
  MpiGroup group(world, limit);
  const std::string own_space = process_id_space();
  for (const Bytes& card : gather_bytes(group, ByteWriter().list(host_name()).list(own_space).value(getpid()).take())) {
    ByteReader reader(card);
    RankView& view = views_.emplace_back();
    view.host = reader.list<std::string>();
    view.process_visible = reader.list<std::string>() == own_space && !own_space.empty();
    processes_.push_back({reader.value<pid_t>()});
  }
  // Messages are confirmed, so that they do not pile up at a stopped rank and use up MPI's buffers.
  mailbox_.emplace(world, Tag::beat, Tag::beat, /*confirmed=*/true);
  choose_peers();
}

void Watchdog::choose_peers() {
  const int ranks = static_cast<int>(views_.size());
  // The loss of one host must leave a judge.
  const auto elsewhere =
      std::ranges::find_if(views_, [&](const RankView& view) { return view.host != views_[0].host; });
  const auto second_judge = elsewhere == views_.end() ? 1 : elsewhere - views_.begin();
  const auto is_judge = [&](int rank) { return rank == 0 || rank == second_judge; };
  for (int rank = 0; rank < ranks; ++rank) {
    views_[rank].is_judge = is_judge(rank);
    views_[rank].heard = rank == rank_ || is_judge(rank) || is_judge(rank_);
    if (rank != rank_ && views_[rank].heard) peers_.push_back(rank);
  }
  for (int next = (rank_ + 1) % ranks; next != rank_ && ward_ < 0; next = (next + 1) % ranks) {
    if (views_[next].process_visible) ward_ = next;
  }
  beat_delay_ = (std::clamp(ranks / kRanksPerTick, 1, kMostTicksPerBeat) - 1) * kTick.count();
}

void Watchdog::advance() { set_flag(advanced_); }

void Watchdog::throw_if_failed() {
  set_flag(polled_);
  if (failed_) throw JobError(verdict_);
}

void Watchdog::enter(Phase phase) {
  advance();
  if (phase_.exchange(phase) != phase) log::debug("phase: {}", name_of(phase));
}

void Watchdog::begin_step(Phase phase) {
  ++step_;
  enter(phase);
}

Verdict Watchdog::complain(Complaint complaint) {
  std::unique_lock lock(mutex_);
  if (!own_complaint_) own_complaint_ = complaint;
  nudged_ = true;
  changed_.notify_all();
  if (stopping_ || !changed_.wait_for(lock, kWaitForVerdict, [this] { return failed_.load(); })) {
    lock.unlock();
    const RankView self{.host = host(rank_), .beat = {.step = step_, .phase = phase_}};
    adopt({complaint.status, fmt::format("{}: {}", describe_rank(rank_, self), complaint.text), true}, true);
  }
  return verdict_;
}

void Watchdog::leave() {
  leaving_ = true;
  join();
  stopping_ = true;
  throw_if_failed();
}

void Watchdog::stop() {
  stopping_ = true;
  join();
}

void Watchdog::join() {
  {
    const std::lock_guard lock(mutex_);
    nudged_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::watch() {
  try {
    for (auto before = Clock::now(); !tick();) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, leaving_ || stopping_ ? kHurriedTick : kTick, [this] { return nudged_; });
      nudged_ = false;
      const auto after = Clock::now();
      now_ += std::min<Seconds>(after - before, kLongestTick).count();
      before = after;
    }
  } catch (const std::exception& error) {
    adopt({1, fmt::format("{} lost its heartbeat: {}", describe_rank(rank_, views_[rank_]), error.what()), true}, true);
  }
}

bool Watchdog::tick() {
  const bool beat_is_due = now_ >= beat_at_ + beat_delay_;
  if (beat_is_due) beat_at_ = now_;
  if (mailbox_) listen();
  for (const int peer : peers_) {
    if ((beat_is_due || peer == ward_ || processes_[peer].missing) && !has_parted(peer)) look_for_process(peer);
  }
  // No rank leaves before this one has sent its last beat.
  if (ward_ >= 0 && !views_[ward_].heard && !views_[rank_].beat.last) look_for_process(ward_);
  if (!failed_) {
    report_self(beat_is_due);
    judge();
  }
  if (stopping_ && !stopping_at_) stopping_at_ = now_;
  if (failed_ || stopping_at_) {
    if (!stopping_at_) return leaving_;
    return now_ > *stopping_at_ + kWaitForDelivery || !mailbox_ || mailbox_->has_sent_all();
  }
  return views_[rank_].beat.last && std::ranges::all_of(peers_, [this](int peer) { return has_parted(peer); });
}

bool Watchdog::has_parted(int peer) {
  return views_[peer].beat.last && views_[rank_].beat.last && mailbox_.value().has_sent(peer);
}

// The other ranks know of each other only through the judges, whose last beat therefore says that all are done.
bool Watchdog::may_send_last_beat() const {
  return leaving_ && (!views_[rank_].is_judge || std::ranges::all_of(views_, [](const RankView& view) {
           return view.is_judge || view.beat.last;
         }));
}

void Watchdog::note(int rank, const Beat& beat, const Complaint& complaint) {
  RankView& view = views_[rank];
  view.heard_at = now_;
  if (beat.advances != view.beat.advances) view.advanced_at = now_;
  if (beat.polls != view.beat.polls) view.polled_at = now_;
  view.beat = beat;
  if (beat.dead_rank >= 0) views_.at(beat.dead_rank).dead = true;
  if (stop_signal_ == 0) stop_signal_ = beat.signal;
  if (complaint.status == 0 || view.complaint) return;
  view.complaint = complaint;
  view.complained_at = now_;
}

void Watchdog::listen() {
  while (const std::optional<Letter> letter = mailbox_.value().poll()) {
    ByteReader reader(letter->bytes);
    const auto beat = reader.value<Beat>();
    note(letter->from, beat, {reader.value<int>(), reader.list<std::string>()});
    const Verdict verdict{reader.value<int>(), reader.list<std::string>()};
    if (verdict.status != 0) adopt(verdict, false);
  }
}

void Watchdog::look_for_process(int rank) {
  if (!views_[rank].process_visible) return;
  Process& process = processes_[rank];
  // One tick's delay lets the last words of a rank that has exited arrive.
  if (process.missing) views_[rank].dead = true;
  process.missing = kill(process.id, 0) != 0 && errno == ESRCH;
}

void Watchdog::report_self(bool beat_is_due) {
  const RankView before = views_[rank_];
  const auto dead = std::ranges::find_if(views_, &RankView::dead);
  const Beat beat{.step = step_,
                  .advances = before.beat.advances + (advanced_.exchange(false) ? 1 : 0),
                  .polls = before.beat.polls + (polled_.exchange(false) || leaving_ ? 1 : 0),
                  .dead_rank = dead == views_.end() ? -1 : static_cast<int>(dead - views_.begin()),
                  .signal = stop_signal_ != 0 ? stop_signal_.load() : caught_stop_signal(),
                  .phase = phase_,
                  .last = may_send_last_beat(),
                  .replica = replica_};
  std::uint64_t steps = 0;
  bool stepping = false;
  for (const RankView& view : views_) {
    steps += view.beat.step;
    stepping |= is_step(view.beat.phase);
  }
  stepping |= std::exchange(steps_of_all_, steps) != steps;
  if (stop_signal_ == 0 || beat.phase != Phase::idle || stepping) stop_ignored_since_ = now_;
  if (!sigterm_at_ && caught_sigterm()) sigterm_at_ = now_;

  std::optional<Complaint> complaint;
  {
    const std::lock_guard lock(mutex_);
    complaint = own_complaint_;
    // Renewed at every tick, so it fires only if this thread hangs in MPI.
    if (hard_exit_ != nullptr && !failed_) {
      hard_exit_->arm(Seconds(timeout_) + kExitAfterVerdict, 1, describe_rank(rank_, before) + " is stuck in MPI");
    }
  }
  if (!complaint && rank_ == 0 && stop_signal_ != 0) complaint = complain_of_signal(beat);
  note(rank_, beat, complaint.value_or(Complaint{0}));
  // Nothing follows a last beat but a complaint, since its receiver may have gone.
  const bool has_news = beat.last != before.beat.last || (complaint && !before.complaint) ||
                        (!beat.last && (beat.dead_rank != before.beat.dead_rank || beat.signal != before.beat.signal));
  if (!has_news && (beat.last || !beat_is_due)) return;
  const Bytes bytes = message({0});
  for (const int peer : peers_) {
    if (!views_[peer].dead && (has_news || mailbox_.value().has_sent(peer))) mailbox_.value().post(peer, bytes);
  }
}

std::optional<Complaint> Watchdog::complain_of_signal(const Beat& beat) const {
  const int status = 128 + stop_signal_;
  if (beat.phase < Phase::idle) {
    return Complaint{status, fmt::format("stopped by a signal during {}", name_of(beat.phase))};
  }
  if (now_ - stop_ignored_since_ <= timeout_) return std::nullopt;
  return Complaint{status, fmt::format("stopped by a signal, after waiting {:g} s for a reader or client", timeout_)};
}

void Watchdog::judge() {
  const Observation seen{views_, now_, timeout_, sigterm_at_, beat_delay_};
  healthy_ = looks_healthy(seen);
  const std::optional<Finding> finding = find_failure(seen);
  if (!finding) return found_at_.reset();
  if (!found_at_) found_at_ = now_;
  // Should the speaker fail too, the others step in one at a time.
  if (finding->speaker == rank_ || now_ > *found_at_ + kWaitForSpeaker + rank_ * 4 * kTick.count()) {
    adopt(finding->verdict, true);
    const Bytes bytes = message(finding->verdict);
    for (int rank = 0; rank < std::ssize(views_); ++rank) {
      if (rank != rank_ && !views_[rank].dead) mailbox_.value().post(rank, bytes);
    }
  }
}

void Watchdog::adopt(const Verdict& verdict, bool speak) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  if (hard_exit_ != nullptr) {
    hard_exit_->settle(kExitAfterVerdict, verdict.status);
    if (!peers_.empty()) kill_self_after(2 * kExitAfterVerdict);
    if (speak) log::error("{}", verdict.message);
  }
  verdict_ = verdict;
  failed_ = true;
  changed_.notify_all();
}

// A message is this rank's beat, its complaint and a verdict. A status of 0 stands for none.
Bytes Watchdog::message(const Verdict& verdict) const {
  const Complaint complaint = views_[rank_].complaint.value_or(Complaint{0});
  ByteWriter writer;
  writer.value(views_[rank_].beat).value(complaint.status).list(complaint.text);
  return writer.value(verdict.status).list(verdict.message).take();
}

}  // namespace yoke
