// Each source in this directory is compiled once per instruction set, and the variant is chosen at run time.
//
// Such sources call no inline function or template from outside this directory, the standard library's included:
// the linker keeps one copy of those, and it could be the one with instructions that the CPU lacks.
#pragma once

#include <cstdint>

namespace opweld {

// The baseline is SSE2 on x86-64, and NEON on aarch64.
enum class Isa { baseline, avx2, avx512 };

Isa active_isa();

constexpr int get_lane_count(Isa isa) { return isa == Isa::avx512 ? 16 : isa == Isa::avx2 ? 8 : 4; }
#ifdef __aarch64__
constexpr int get_register_count(Isa) { return 32; }
#else
constexpr int get_register_count(Isa isa) { return isa == Isa::avx512 ? 32 : 16; }
#endif

}  // namespace opweld

// The variant of a function template in `simd` that this CPU runs.
#ifdef OPWELD_ONLY_ISA
#define OPWELD_SIMD(function) (&simd::function<Isa::OPWELD_ONLY_ISA>)
#else
#define OPWELD_SIMD(function)                                 \
  (active_isa() == Isa::avx512 ? &simd::function<Isa::avx512> \
   : active_isa() == Isa::avx2 ? &simd::function<Isa::avx2>   \
                               : &simd::function<Isa::baseline>)
#endif

// Emits the variant that is being compiled.
#define OPWELD_INSTANTIATE(function) template decltype(function<kIsa>) function<kIsa>
