"""Prints codebooks.h, from the gguf package: python make_codebooks.py >codebooks.h"""

import textwrap

import gguf.quants
import numpy as np

HEAD = """\
// The codebooks of GGUF's IQ types. make_codebooks.py writes this file.
#pragma once

#include "store/tensor/codebook.h"

namespace tensord {

// clang-format off
"""
TAIL = """\
// clang-format on

}  // namespace tensord"""


def definition(name: str) -> str:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    count, length = kind.grid_shape
    digits = np.searchsorted(kind.grid_map, kind.grid.reshape(count, length))
    rows = (digits << np.arange(0, 16, 16 // length)).sum(axis=1)
    body = textwrap.indent(textwrap.fill(" ".join(f"0x{row:04x}," for row in rows), 96), "    ")
    constant = "k" + name.title().replace("_", "")
    levels = ", ".join(map(str, kind.grid_map))
    start = f"inline constexpr auto {constant} = codebook<std::uint{8 * length}_t, {count}>"
    return f"{start}({{{levels}}}, {{\n{body}\n}});\n"


if __name__ == "__main__":
    names = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    print(HEAD + "\n".join(map(definition, names)) + TAIL)
