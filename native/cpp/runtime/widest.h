// Lets the compiler vectorize a scalar loop over integers or booleans for the active instruction set.
#pragma once

#include "ukernels/isa.h"

namespace opweld {

#ifdef OPWELD_X86
// Flattening leaves no shared inline function with these instructions in it.
template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void with_avx512(Loop loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(Loop loop) {
  loop();
}
#endif

// `loop` must capture by value. The compiler may contract its float operations into FMAs.
template <class Loop>
void with_widest_vectors(Loop loop) {
#if defined(OPWELD_X86) && defined(OPWELD_ONLY_ISA)
  if constexpr (Isa::OPWELD_ONLY_ISA == Isa::avx512) return with_avx512(loop);
  if constexpr (Isa::OPWELD_ONLY_ISA == Isa::avx2) return with_avx2(loop);
#elif defined(OPWELD_X86)
  if (active_isa() == Isa::avx512) return with_avx512(loop);
  if (active_isa() == Isa::avx2) return with_avx2(loop);
#endif
  loop();
}

}  // namespace opweld
