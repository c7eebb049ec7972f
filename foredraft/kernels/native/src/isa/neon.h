// What the NEON units share. Their 32 registers hold 24 sums: twelve rows of a panel, or six of two.
#pragma once

#include <arm_neon.h>

constexpr int LANES = 4, REGISTERS = 32, TILE_ROWS = 12, WIDE_ROWS = 6, PACKED_ROWS = 4, UNPACKED_ROWS = 8;
constexpr int LOOKAHEAD = 4096, WIDE_LOOKAHEAD = 4096;
constexpr bool SIGNED_LEVELS = true, WIDE_SUMS = true, FUSED_MULTIPLY_ADD = true;

#include "../kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load_halves(const uint8_t* from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(uint16_t* to, Floats value) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
INLINE Words look_up(Words table, Words indexes) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indexes))); }

INLINE Ints load_signed_bytes(const uint8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
}

}  // namespace
