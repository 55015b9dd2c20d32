// Runs the blocks of a launch, as unkindly as CUDA allows.
//
// Blocks go backwards, and each warp runs alone up to the next barrier. Memory starts as NaN. An asynchronous copy spoils
// its target at once, and arrives only when it is waited for. Two threads that touch a byte of shared memory between two
// barriers, one of them writing, are a fault. Threads that have gone different ways run from the lowest address first.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <set>

#include "machine.h"

Memory memory;

u64 Memory::allocate(u64 size, u8 fill) {
  u64 address = next;
  next += (size + 8191) / 4096 * 4096;
  held += size;
  blocks[address].assign(size, fill);
  return address;
}

bool Memory::release(u64 address) {
  auto block = blocks.extract(address);
  if (block) held -= block.mapped().size();
  return bool(block);
}

u8* Memory::find(u64 address, u64 size) {
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return nullptr;
  u64 offset = address - (--block)->first;
  return offset + size <= block->second.size() ? block->second.data() + offset : nullptr;
}

namespace {

constexpr int WARP = 32, ENDED = 1 << 30, NOBODY = -1, SEVERAL = -2;
constexpr int ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719;

using Lanes = std::array<u64, WARP>;

template <class Visit> void each_lane(u32 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

struct Copy {
  u64 target;
  std::vector<u8> bytes;
};

struct Warp {
  int first;  // thread
  std::vector<Lanes> registers;
  std::array<int, WARP> next;
  std::array<std::deque<std::vector<Copy>>, WARP> copies;  // the last group is still open
  int barrier = -1;                                        // at which it waits
};

class Block {
 public:
  Block(const Launch& launch, u32 index)
      : kernel(*launch.kernel), shared(kernel.shared_bytes, 255), local(launch.threads * kernel.local_bytes, 255),
        readers(shared.size()), writers(shared.size()) {
    for (u32 first = 0; first < launch.threads; first += WARP) {
      Warp& warp = warps.emplace_back(Warp{int(first), std::vector<Lanes>(kernel.registers), {}, {}});
      for (u32 lane = 0; lane < WARP; lane++) {
        warp.next[lane] = first + lane < launch.threads ? 0 : ENDED;
        warp.registers[0][lane] = first + lane;
        warp.copies[lane].resize(1);
      }
      warp.registers[1].fill(index);
      for (int i = 0; i < kernel.parameters; i++) warp.registers[2 + i].fill(launch.arguments[i]);
      for (int i = 0; i < kernel.constant_count; i++) warp.registers[2 + kernel.parameters + i].fill(kernel.constants[i]);
    }
  }

  void run() {
    for (std::set<int> barriers = {0}; !barriers.empty();) {
      std::ranges::fill(readers, NOBODY), std::ranges::fill(writers, NOBODY);
      barriers.clear();
      for (auto warp = warps.rbegin(); warp != warps.rend(); ++warp) {
        for (warp->barrier = -1; warp->barrier < 0 && step(*warp);) {}
        if (warp->barrier >= 0) barriers.insert(warp->barrier);
      }
      if (barriers.size() > 1) throw Fault{LAUNCH_FAILED, "warps wait at different barriers"};
    }
  }

 private:
  Kernel& kernel;
  std::vector<u8> shared, local;
  std::vector<int16_t> readers, writers;  // of each byte of shared memory, since the last barrier
  std::vector<Warp> warps;

  // Runs the threads that are furthest behind up to their next branch, or gives false if all have ended.
  bool step(Warp& warp) {
    int at = ENDED;
    u32 lanes = 0, alive = 0;
    for (int lane = 0; lane < WARP; lane++) alive |= u32(warp.next[lane] != ENDED) << lane;
    each_lane(alive, [&](int lane) {
      u32 together = 0;
      if (warp.next[lane] >= at) return;
      for (int other = 0; other < WARP; other++) together |= u32(warp.next[other] == warp.next[lane]) << other;
      if (kernel.instructions[warp.next[lane]].kind < BARRIER || together == alive) at = warp.next[lane], lanes = together;
    });
    if (!alive) return false;
    if (!lanes) throw Fault{LAUNCH_FAILED, "the threads of a warp wait at different places"};
    int limit = ENDED;  // where others wait to join
    each_lane(alive & ~lanes, [&](int lane) { limit = warp.next[lane] > at ? std::min(limit, warp.next[lane]) : limit; });
    for (; at < limit && warp.barrier < 0; at++) {
      const Instruction& instruction = kernel.instructions[at];
      if (instruction.kind >= BARRIER && lanes != alive) break;
      u32 active = lanes;
      if (instruction.guard >= 0) {
        each_lane(lanes, [&](int lane) {
          active ^= u32(int(warp.registers[instruction.guard][lane] & 1) == instruction.is_negated) << lane;
        });
      }
      if (active && (instruction.kind == BRANCH || instruction.kind == EXIT)) {
        each_lane(active, [&](int lane) { warp.next[lane] = instruction.kind == EXIT ? ENDED : instruction.offsets[0]; });
        lanes &= ~active, at++;
        break;
      }
      if (instruction.kind == BARRIER) warp.barrier = at;
      else if (active) execute(warp, instruction, active);
    }
    each_lane(lanes, [&](int lane) { warp.next[lane] = at; });
    return true;
  }

  void execute(Warp& warp, const Instruction& instruction, u32 lanes) {
    auto operand = [&](int i) -> Lanes& { return warp.registers[instruction.operands[i]]; };
    if (instruction.kind > BARRIER && lanes != ~0u) throw Fault{LAUNCH_FAILED, "a part of a warp lacks"};
    switch (instruction.kind) {
      case SCALAR: {
        Lanes &result = operand(0), &a = operand(1), &b = operand(2), &c = operand(3), &d = operand(4);
        return each_lane(lanes, [&](int i) { result[i] = instruction.scalar(a[i], b[i], c[i], d[i]); });
      }
      case LOAD:
      case STORE: {
        int bytes = instruction.bytes, unused = 64 - 8 * bytes;
        auto places = access(warp, instruction, 0, instruction.space, bytes * instruction.count, lanes);
        for (int element = 0; element < instruction.count; element++) {
          each_lane(lanes, [&](int lane) {
            u64& value = operand(1 + element)[lane];
            if (instruction.kind == STORE) return void(memcpy(places[lane] + element * bytes, &value, bytes));
            memcpy(&(value = 0), places[lane] + element * bytes, bytes);
            if (instruction.is_signed) value = int64_t(value << unused) >> unused;
          });
        }
        return;
      }
      case COMPARE_AND_SWAP: {
        auto places = access(warp, instruction, 0, GLOBAL, 4, lanes);
        return each_lane(lanes, [&](int lane) {
          u32 &word = *reinterpret_cast<u32*>(places[lane]), before = word;
          if (word == u32(operand(2)[lane])) word = operand(3)[lane];
          operand(1)[lane] = before;
        });
      }
      case COPY_ASYNC: {  // the bytes that its last operand does not cover become zeros
        u32 reading = 0;
        each_lane(lanes, [&](int lane) { reading |= u32(u32(operand(2)[lane]) != 0) << lane; });
        auto targets = access(warp, instruction, 0, SHARED, instruction.bytes, lanes);
        auto sources = access(warp, instruction, 1, GLOBAL, instruction.bytes, reading);
        return each_lane(lanes, [&](int lane) {
          Copy copy{u64(targets[lane] - shared.data()), std::vector<u8>(instruction.bytes)};
          std::copy_n(sources[lane], u32(operand(2)[lane]), copy.bytes.data());
          memset(targets[lane], 255, instruction.bytes);
          warp.copies[lane].back().push_back(std::move(copy));
        });
      }
      case COMMIT:
        return each_lane(lanes, [&](int lane) { warp.copies[lane].emplace_back(); });
      case WAIT:
        return each_lane(lanes, [&](int lane) {
          for (auto& groups = warp.copies[lane]; int(groups.size()) - 1 > instruction.count; groups.pop_front()) {
            for (Copy& copy : groups.front()) {
              note_shared(warp.first + lane, copy.target, copy.bytes.size(), true);
              std::ranges::copy(copy.bytes, &shared[copy.target]);
            }
          }
        });
      case SHUFFLE: {
        if (u32(operand(3)[0]) != 31 || u32(operand(4)[0]) != ~0u) throw Fault{LAUNCH_FAILED, "a shuffle of a part of a warp"};
        Lanes given = operand(1);
        return each_lane(lanes, [&](int lane) { operand(0)[lane] = u32(given[lane ^ (operand(2)[lane] & 31)]); });
      }
      case LOAD_MATRIX: {  // eight threads name the rows of each matrix of 8 by 8 halves
        auto rows = access(warp, instruction, 0, SHARED, 16, ~0u >> (WARP - 8 * instruction.count));
        bool is_transposed = strstr(instruction.name, ".trans");
        for (int matrix = 0; matrix < instruction.count; matrix++) {
          auto element = [&](int row, int column) -> u32 {
            if (is_transposed) std::swap(row, column);
            return reinterpret_cast<u16*>(rows[8 * matrix + row])[column];
          };
          each_lane(lanes, [&](int i) { operand(1 + matrix)[i] = element(i / 4, i % 4 * 2) | element(i / 4, i % 4 * 2 + 1) << 16; });
        }
        return;
      }
      default:
        return multiply(warp, instruction);
    }
  }

  // By "Matrix Fragments for mma" in the manual. In each shape, a word holds neighbours along the depth, and four
  // threads hold four such words of a row of the left matrix, or of a column of the right one.
  void multiply(Warp& warp, const Instruction& instruction) {
    int rows, depth;
    char sums[8], types[2][8];
    sscanf(instruction.name, "mma.m%dn8k%d.row.col.%7[^.].%7[^.].%7[^.]", &rows, &depth, sums, types[0], types[1]);
    bool is_integer = sums[0] == 's';
    int in_word = is_integer ? 4 : 2, halves = rows / 8, steps = depth / (4 * in_word), results = 2 * halves;
    auto word = [&](int operand, int lane) -> u64& { return warp.registers[instruction.operands[operand]][lane]; };
    auto number = [&](int side, int operand, int line, int k) -> double {
      u32 bits = u32(word(operand, line * 4 + k / in_word % 4)) >> (k % in_word * 32 / in_word);
      return !is_integer ? widen_half(bits, types[side][0] == 'b') : types[side][0] == 's' ? int8_t(bits) : u8(bits);
    };
    double left[16][32], right[8][32];
    for (int k = 0; k < depth; k++) {
      int step = k / (4 * in_word);
      for (int i = 0; i < rows; i++) left[i][k] = number(0, results + step * halves + i / 8, i % 8, k);
      for (int j = 0; j < 8; j++) right[j][k] = number(1, results + steps * halves + step, j, k);
    }
    for (int lane = 0; lane < WARP; lane++) {
      for (int slot = 0; slot < results; slot++) {
        double sum = 0;
        for (int k = 0; k < depth; k++) sum += left[lane / 4 + slot / 2 * 8][k] * right[lane % 4 * 2 + slot % 2][k];
        u32 before = word(results + steps * (halves + 1) + slot, lane);
        word(slot, lane) = is_integer ? before + u32(int32_t(sum)) : std::bit_cast<u32>(float(std::bit_cast<float>(before) + sum));
      }
    }
    kernel.traffic.products++;
  }

  // Checks and counts an access by the address that is operand `which`. Gives where each thread's bytes are.
  std::array<u8*, WARP> access(Warp& warp, const Instruction& instruction, int which, Space space, u64 size, u32 lanes) {
    std::array<u8*, WARP> places{};
    Lanes addresses;
    each_lane(lanes, [&](int lane) {
      u64 address = warp.registers[instruction.operands[which]][lane] + instruction.offsets[which];
      addresses[lane] = address = space == GLOBAL ? address : u32(address);
      if (address % size) throw Fault{MISALIGNED_ADDRESS, std::string("a misaligned ") + instruction.name};
      if (space == GLOBAL) places[lane] = memory.find(address, size);
      else if (space == SHARED && address + size <= shared.size()) places[lane] = &shared[address];
      else if (space == LOCAL && address + size <= u64(kernel.local_bytes)) {
        places[lane] = &local[(warp.first + lane) * kernel.local_bytes + address];
      }
      if (!places[lane]) throw Fault{ILLEGAL_ADDRESS, std::string("out of bounds in ") + instruction.name};
      bool is_write = instruction.kind == STORE || instruction.kind == COPY_ASYNC;
      if (space == SHARED) note_shared(warp.first + lane, address, size, is_write);
    });
    if (space == SHARED) count_conflicts(addresses, size, lanes);
    if (space == GLOBAL) count_sectors(addresses, size, lanes);
    return places;
  }

  void note_shared(int thread, u64 address, u64 size, bool is_write) {
    for (u64 at = address; at < address + size; at++) {
      auto is_other = [&](int known) { return known != NOBODY && known != thread; };
      if (is_other(writers[at]) || (is_write && is_other(readers[at]))) {
        throw Fault{LAUNCH_FAILED, "a race on byte " + std::to_string(at) + " of shared memory"};
      }
      if (is_write) writers[at] = thread;
      else readers[at] = is_other(readers[at]) ? SEVERAL : thread;
    }
  }

  // There are 32 banks of 4 bytes. A warp is served in phases of at most 128 bytes.
  void count_conflicts(const Lanes& addresses, u64 size, u32 lanes) {
    int together = 128 / std::max<u64>(size, 4);
    for (int first = 0; first < WARP; first += together) {
      int words[WARP], count = 0, turns[WARP] = {}, most = 1;
      each_lane(lanes & ~0u >> (WARP - together) << first, [&](int lane) {
        int word = addresses[lane] / 4;  // wide accesses are aligned, so their first words tell
        if (std::find(words, words + count, word) == words + count) most = std::max(most, ++turns[(words[count++] = word) % WARP]);
      });
      kernel.traffic.shared_accesses += count > 0;
      kernel.traffic.bank_conflicts += most - 1;
    }
  }

  // Memory comes in sectors of 32 bytes.
  void count_sectors(const Lanes& addresses, u64 size, u32 lanes) {
    auto distinct = [&](u64 unit) {
      u64 seen[WARP], count = 0;
      each_lane(lanes, [&](int lane) {
        if (std::find(seen, seen + count, addresses[lane] / unit) == seen + count) seen[count++] = addresses[lane] / unit;
      });
      return count;
    };
    kernel.traffic.sectors += distinct(32);
    kernel.traffic.needed_sectors += (distinct(size) * size + 31) / 32;
  }
};

}  // namespace

void run(const Launch& launch, u32 most_blocks) {
  launch.kernel->traffic.launches++;
  for (u32 index = std::min(launch.blocks, most_blocks); index--;) Block(launch, index).run();
}
