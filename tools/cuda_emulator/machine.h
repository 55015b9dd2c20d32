// What the parts of the emulator share: kernels as `ptx.py` lays them out, device memory, and launches.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// An operation on the registers of one thread. Each holds its value in its low bits.
using Scalar = u64 (*)(u64, u64, u64, u64);
Scalar find_scalar(const std::string& name);
float widen_half(u16 bits, bool is_bfloat);

enum Kind : int32_t {
  SCALAR, BRANCH, EXIT, LOAD, STORE, COMPARE_AND_SWAP, COPY_ASYNC, COMMIT, WAIT,
  BARRIER, SHUFFLE, LOAD_MATRIX, MULTIPLY,  // from BARRIER on, a whole warp must come
};
enum Space : int32_t { GLOBAL, SHARED, LOCAL };

struct Instruction {
  char name[64];  // as in PTX, less the modifiers that change no result
  Kind kind;
  Space space;
  int32_t guard, is_negated;  // the guard is a register, or -1
  int32_t bytes, is_signed;   // of one element that is moved
  int32_t count;              // of those elements, of matrices, or of groups that may still be under way
  int32_t operands[16];       // registers, in PTX's order but with any address first
  int64_t offsets[2];         // of the addresses, or the target of a branch
  Scalar scalar;
};

// Counted over the accesses of whole warps.
struct Traffic {
  u64 launches, shared_accesses, bank_conflicts, sectors, needed_sectors, products;
};

struct Kernel {
  Instruction* instructions;
  const u64* constants;  // registers start with: the thread, the block, the parameters, and these
  int32_t size, registers, parameters, constant_count, shared_bytes, local_bytes, most_threads;
  Traffic traffic;
};

struct Launch {
  Kernel* kernel;
  std::string name;
  u32 blocks, threads;
  std::vector<u64> arguments;
};

// What the driver then reports, for good.
struct Fault {
  int status;
  std::string text;
};

// Addresses mean nothing to the host, which crashes if it reads one.
class Memory {
 public:
  u64 allocate(u64 size, u8 fill);
  bool release(u64 address);
  u8* find(u64 address, u64 size);  // null unless the bytes lie within one allocation
  u64 held = 0;

 private:
  std::map<u64, std::vector<u8>> blocks;
  u64 next = 0x200000000000;
};

extern Memory memory;

// Runs the first `most_blocks` blocks, and throws a `Fault` at the first thing that a GPU would not tolerate.
void run(const Launch& launch, u32 most_blocks);
