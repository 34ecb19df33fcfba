// Decodes a listing from assembler.py, and runs it a cluster at a time, with the warps in a random order.
#include <memory>
#include <random>
#include <sstream>

#include "arithmetic.h"
#include "matrices.h"

namespace {

struct Instruction {
  Step step;
  int guard;
  bool negated;
  std::string text;
};

struct Program {
  size_t slots;
  std::vector<u64> constants;  // the first slots
  std::vector<Instruction> code;
};

void add_part(Opcode& op, const std::string& part) {
  static const std::map<std::string, Type> named = {
      {"pred", {Type::UNSIGNED, 1}},   {"f64", {Type::F64, 64}},      {"f32", {Type::F32, 32}},
      {"f16", {Type::F16, 16}},        {"f16x2", {Type::F16, 16, 2}}, {"bf16", {Type::BF16, 16}},
      {"bf16x2", {Type::BF16, 16, 2}}, {"e4m3", {Type::E4M3, 8}},     {"e4m3x2", {Type::E4M3, 8, 2}}};
  op.parts.push_back(part);
  if (named.count(part)) op.types.push_back(named.at(part));
  else if (std::strchr("bsu", part[0]) && std::isdigit(part[1])) {
    op.types.push_back({part[0] == 's' ? Type::SIGNED : Type::UNSIGNED, std::stoi(part.substr(1))});
  }
}

Step step_for(const Opcode& op) {
  if (op.name() == "bra") return {[target = op.slot(0)](Thread& t) { t.pc = t.r[target] - 1; }};
  if (op.name() == "ret") return {[](Thread& t) { t.state = Thread::EXITED; }};
  // Launches run one after another, and memory is always coherent.
  for (const char* idle : {"fence", "pmevent", "griddepcontrol", "prefetch", "createpolicy", "setmaxnreg",
                           "wgmma.fence", "wgmma.commit", "cp.async.bulk.prefetch"}) {
    if (op.starts(idle)) return {[](Thread&) {}};
  }
  for (const auto family : {barrier_step, warp_step, memory_step, matrix_step, arithmetic_step}) {
    if (Step step = family(op)) return step;
  }
  return {[](Thread&) { require(false, "this instruction is not emulated"); }};
}

class Scheduler {
 public:
  Scheduler(const Program& program, Device& device, std::mt19937& random)
      : code_(program.code), device_(device), random_(random) {}

  void run() {
    std::vector<Thread*> warps;
    for (Cta* cta : device_.cluster) {
      for (size_t first = 0; first < cta->threads.size(); first += WARP) warps.push_back(&cta->threads[first]);
    }
    while (!warps.empty()) {
      std::shuffle(warps.begin(), warps.end(), random_);
      bool moved = false;
      for (Thread* warp : warps) moved |= advance_warp(warp);
      if (!moved && device_.in_flight.empty()) report_deadlock(warps);
      for (size_t count = moved ? random_() % 4 : 1 + random_() % 64; count && !device_.in_flight.empty(); count--) {
        device_.in_flight.front()();
        device_.in_flight.pop_front();
      }
      const auto has_ended = [](Thread* warp) { return count_in(warp, Thread::EXITED) == WARP; };
      warps.erase(std::remove_if(warps.begin(), warps.end(), has_ended), warps.end());
    }
  }

  std::string location() const { return current_ ? describe(*current_) : ""; }

 private:
  static int count_in(Thread* warp, Thread::State state) {
    return std::count_if(warp, warp + WARP, [=](const Thread& t) { return t.state == state; });
  }

  // Each lane runs alone for as long as it can, which exposes any reliance on lanes keeping in step.
  bool advance_warp(Thread* warp) {
    for (bool moved = false;; moved = true) {
      const int first = random_() % WARP;
      for (int lane = 0; lane < WARP; lane++) moved |= advance_thread(warp[(first + lane) % WARP]);
      if (count_in(warp, Thread::AT_WARP_STEP) < WARP) return moved;
      current_ = warp;
      const Instruction& instruction = code_[warp->pc - 1];
      for (Thread* t = warp; t < warp + WARP; t++) {
        require(t->pc == warp->pc || code_[t->pc - 1].text == "bar.warp.sync", "the lanes of a warp have parted ways");
        t->state = Thread::RUNNING;
      }
      instruction.step.run(*warp);
    }
  }

  bool advance_thread(Thread& t) {
    const bool polled = t.state == Thread::POLLING;
    if (polled) t.state = Thread::RUNNING, t.pc--;
    current_ = &t;
    int steps = 0;
    for (; t.state == Thread::RUNNING; t.pc++, steps++) {
      require(steps < MOST_STEPS, "a loop does not end");
      const Instruction& instruction = code_[t.pc];
      if ((t.r[instruction.guard] != 0) == instruction.negated) continue;
      if (instruction.step.by_warp) t.state = Thread::AT_WARP_STEP;
      else instruction.step.run(t);
    }
    return steps > (polled && t.state == Thread::POLLING);
  }

  std::string describe(const Thread& t) const {
    const int at = t.pc - (t.state != Thread::RUNNING);
    return "\n  thread " + std::to_string(t.index) + " at instruction " + std::to_string(at) + ", " + code_[at].text;
  }

  void report_deadlock(const std::vector<Thread*>& warps) {
    std::string report = "deadlock";
    for (Thread* warp : warps)
      report += describe(*std::find_if(warp, warp + WARP, [](Thread& t) { return t.state != Thread::EXITED; }));
    current_ = nullptr;
    throw std::runtime_error(report);
  }

  static constexpr int MOST_STEPS = 1 << 28;

  const std::vector<Instruction>& code_;
  Device& device_;
  std::mt19937& random_;
  Thread* current_ = nullptr;
};

struct Geometry {
  u32 grid[3], threads, shared_bytes, cluster_ctas;
};

// Registers keep whatever an earlier thread left there, and shared memory starts as poison.
void start(Cta& cta, Device& device, const Program& program, const Geometry& geometry, std::array<u32, 3> cta_index) {
  thread_local std::vector<u64> registers;
  const size_t slots = geometry.threads * program.slots, first = device.cluster.size() * slots;
  if (registers.size() < geometry.cluster_ctas * slots) registers.resize(geometry.cluster_ctas * slots);
  device.cluster.push_back(&cta);
  std::memset(cta.shared, POISON, cta.shared_bytes);
  device.memory.push_back({u64(cta.shared), u64(cta.shared + cta.shared_bytes)});
  cta.threads.reserve(geometry.threads);
  for (u32 index = 0; index < geometry.threads; index++) {
    u64* const r = &registers[first + index * program.slots];
    std::copy(program.constants.begin(), program.constants.end(), r);
    r[THREAD_INDEX] = index, r[THREAD_COUNT] = geometry.threads, r[LANE] = index % WARP;
    for (int axis = 0; axis < 3; axis++)
      r[BLOCK_INDEX + axis] = cta_index[axis], r[GRID_SIZE + axis] = geometry.grid[axis];
    cta.threads.push_back({r, &cta, &device, int(index)});
  }
}

}  // namespace

extern "C" Program* load(const char* listing) {
  auto program = std::make_unique<Program>();
  std::istringstream lines(listing);
  std::string line;
  std::getline(lines, line);
  std::istringstream values(line);
  values >> program->slots;
  for (u64 value; values >> value;) program->constants.push_back(value);
  while (std::getline(lines, line)) {
    Instruction& instruction = program->code.emplace_back();
    std::istringstream words(line);
    words >> instruction.text >> instruction.guard >> instruction.negated;
    Opcode op{instruction.text};
    std::istringstream parts(op.text);
    for (std::string part; std::getline(parts, part, '.');) add_part(op, part);
    for (int slot; words >> slot;) op.slots.push_back(slot);
    instruction.step = step_for(op);
  }
  return program.release();
}

// Gives a description of the first fault, or null.
extern "C" const char* launch(const Program* program, const Geometry* geometry, char* parameters, const Span* memory,
                              int spans, u32 seed) {
  struct alignas(1024) SharedMemory {
    char bytes[227 * 1024];
  };
  thread_local std::vector<SharedMemory> shared;
  if (shared.size() < geometry->cluster_ctas) shared.resize(geometry->cluster_ctas);
  if (geometry->grid[0] % geometry->cluster_ctas) return "the grid is not made of whole clusters";
  thread_local std::string fault;
  std::mt19937 random(seed);
  std::vector<std::array<u32, 3>> cta_indices;
  for (u32 z = 0; z < geometry->grid[2]; z++) {
    for (u32 y = 0; y < geometry->grid[1]; y++) {
      for (u32 x = 0; x < geometry->grid[0]; x += geometry->cluster_ctas) cta_indices.push_back({x, y, z});
    }
  }
  std::shuffle(cta_indices.begin(), cta_indices.end(), random);
  for (const auto& [x, y, z] : cta_indices) {
    Device device{parameters, {memory, memory + spans}};
    std::deque<Cta> cluster;
    for (u32 rank = 0; rank < geometry->cluster_ctas; rank++) {
      cluster.push_back({shared[rank].bytes, geometry->shared_bytes});
      start(cluster.back(), device, *program, *geometry, {x + rank, y, z});
    }
    Scheduler scheduler(*program, device, random);
    try {
      scheduler.run();
    } catch (const std::exception& error) {
      return (fault = error.what() + scheduler.location()).c_str();
    }
  }
  return nullptr;
}
