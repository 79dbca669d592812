// Reads single fields out of a file's blocks of 256 weights in a grid format, as grid_formats.py describes them.
// This is both C and CUDA. Python prints a number for each format, and which of them GRID_FORMAT is.
//
// An octet is 8 neighbouring weights. No index has more bits than its grid needs, whatever the bytes are.
#pragma once

INLINE u32 u16_in(const u8* bytes) { return bytes[0] | bytes[1] << 8; }
INLINE u32 u32_in(const u8* bytes) { return u16_in(bytes) | u16_in(bytes + 2) << 16; }

// Field i of a run of fields of 1, 2 or 4 bits.
INLINE u32 field_in(const u8* bytes, int i, int bits) {
  return bytes[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
}

// The XXS formats have a word for each 32 weights, with their signs and their multiple.
INLINE u32 xxs_word(const u8* block, int group) {
    return u32_in(GRID_FORMAT == IQ2_XXS ? block + 6 + 8 * group : block + 66 + 4 * group);
}

// The block's index i.
INLINE u32 grid_index(const u8* block, int i) {
    if (GRID_FORMAT == IQ1_S) {
        const u32 high = u16_in(block + 34 + i / 4 * 2);
        return block[2 + i] | (high >> i % 4 * 3 & 7) << 8 | high >> 15 << 11;
    }
    if (GRID_FORMAT == IQ1_M) return block[i] | field_in(block + 32, i, 4) << 8;
    if (GRID_FORMAT == IQ2_XXS) return block[2 + i / 4 * 8 + i % 4];
    if (GRID_FORMAT == IQ2_XS) return u16_in(block + 2 + 2 * i) & 511;
    if (GRID_FORMAT == IQ3_XXS) return block[2 + i];
    return block[2 + i] | field_in(block + 66, i, GRID_FORMAT == IQ2_S ? 2 : 1) << 8;
}

// A bit for each negative weight of an octet. Where seven are stored, the eighth makes their number even.
INLINE u32 grid_signs(const u8* block, int octet) {
    if (GRID_FORMAT == IQ2_S) return block[34 + octet];
    if (GRID_FORMAT == IQ3_S) return block[74 + octet];
    const u32 seven =
        GRID_FORMAT == IQ2_XS ? block[3 + 2 * octet] >> 1 : xxs_word(block, octet / 4) >> octet % 4 * 7 & 127;
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

// A group's multiple is twice this, plus one.
INLINE u32 grid_multiple(const u8* block, int group) {
    if (GRID_FORMAT == IQ1_S) return u16_in(block + 34 + 2 * group) >> 12 & 7;
    if (GRID_FORMAT == IQ1_M) return u16_in(block + 48 + group / 4 * 2) >> group % 4 * 3 & 7;
    if (GRID_FORMAT == IQ2_XXS || GRID_FORMAT == IQ3_XXS) return xxs_word(block, group) >> 28;
    return field_in(block + (GRID_FORMAT == IQ2_XS ? 66 : GRID_FORMAT == IQ2_S ? 74 : 106), group, 4);
}

// The bits of the block's f16.
INLINE u32 grid_factor(const u8* block) {
    if (GRID_FORMAT != IQ1_M) return u16_in(block);
    return block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 | (block[55] & 0xf0) << 8;
}
