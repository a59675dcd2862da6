"""Each illegal use fails to compile, with its own message first, and its legal neighbours compile."""

import re

from compiler import PREAMBLE, TARGET, nvcc

F16 = ".kind = Kind::kF16, .m = 128, .n = 64, .a = kF16"
I8 = ".kind = Kind::kI8, .m = 128, .n = 64, .a = kS8"
MXF4 = ".kind = Kind::kMxf4, .m = 128, .n = 64, .a = kE2M1, .scale = kUe8M0, .block = 32"
PAIR = ", .group = CtaGroup::kTwo"
STATIONARY = ", .weight_stationary = true"
LEGAL = None


def describe(fields, **changes):
    for name, value in changes.items():
        fields = re.sub(rf"\.{name} = [^,]+", f".{name} = {value}", fields)
    return f"(void)instruction_descriptor<Mma{{{fields}}}>();"


def multiply(fields, operands="tile, tile, true"):
    return f"mma<Mma{{{fields}}}>(address, {operands});"


def load(form, registers):
    return f"{{ {registers}; ld<{form}>(r, address); }}"


CASES = {
    "sm_100a": [
        (multiply(I8), LEGAL),
        (multiply(MXF4, "address, tile, Scales{}, Scales{}, true"), LEGAL),
        (describe(F16, a="kE4M3"), "a and b must suit the kind"),
        (describe(F16 + ", .b = kBf16"), "a and b must suit the kind"),
        (describe(MXF4, a="kE4M3"), "a and b must suit the kind"),
        (describe(F16 + ", .d = kF16"), LEGAL),
        (describe(F16 + ", .d = kF16", a="kBf16"), "d must be"),
        (describe(I8 + ", .d = kF32"), "d must be"),
        (describe(MXF4, scale="kUe4M3"), "scale and block must be"),
        (describe(MXF4, block=16), "scale and block must be"),
        (describe(MXF4, kind="Kind::kMxf4Nvf4", scale="kUe4M3"), "scale and block must be"),
        (describe(F16 + ", .scale = kUe8M0, .block = 32"), "scale and block must be"),
        (describe(F16, m=64), LEGAL),
        (describe(F16, m=256), "m must be"),
        (describe(MXF4, m=64), "m must be"),
        (describe(F16 + PAIR, m=64), "m must be"),
        (describe(F16 + STATIONARY, m=256), "m must be"),
        (describe(F16, n=248), LEGAL),
        (describe(F16, n=0), "n must be"),
        (describe(F16, n=12), "n must be"),
        (describe(F16, n=264), "n must be"),
        (describe(F16 + PAIR, n=24), "n must be"),
        (describe(I8, n=24), LEGAL),
        (describe(I8, n=40), "n must be"),
        (describe(I8 + ", .transpose_b = true", n=24), "n must be"),
        (describe(F16 + STATIONARY, n=32), "n must be"),
        (describe(F16 + PAIR + STATIONARY), "no pair and no block scaling"),
        (describe(MXF4 + STATIONARY), "no pair and no block scaling"),
        (describe(MXF4 + ", .transpose_a = true"), "cannot be transposed"),
        (describe(F16 + ", .saturate = true"), "only kI8 can saturate"),
        (describe(I8 + ", .negate_b = true"), "it cannot negate"),
        (describe(F16 + ", .max_shift = 8"), "max_shift is"),
        (describe(F16 + ", .halve_d = 16"), "halve_d is"),
        (describe(I8 + ", .halve_d = 1"), "halve_d is"),
        (describe(F16 + ", .collector = Collector::kFill, .collector_buffer = 1"), "collector_buffer is"),
        (multiply(F16 + ", .sparse = true"), "mma.sp has no wrapper"),
        (
            multiply(F16 + ", .transpose_a = true", "address, tile, true"),
            "in tensor memory cannot be transposed",
        ),
        (multiply(MXF4), "takes the Scales of a and of b"),
        (multiply(F16, "tile, tile, Scales{}, Scales{}, true"), "only a block-scaled multiply takes Scales"),
        (multiply(F16, "tile, tile, true, ZeroColumns{}"), "only a weight-stationary multiply"),
        (multiply(F16 + STATIONARY, "tile, tile, true, DisabledLanes<>{}"), "cannot disable lanes"),
        (multiply(F16, "tile, address, true"), "no instance of overloaded function"),
        (multiply(F16, "tile.bits, tile, true"), "no instance of overloaded function"),
        ("dealloc<32>(address.bits);", "no instance of function template"),
        ("alloc<96>(&address);", "an allocation is 32"),
        ("dealloc<16>(address);", "an allocation is 32"),
        ("{ Allocation<1024> memory(&address); }", "an allocation is 32"),
        (load("Shape::k32x32b", "float r[24]"), "a power of two of registers"),
        (load("Shape::k32x32b", "float r[256]"), "a power of two of registers"),
        (load("Shape::k16x256b", "float r[2]"), "a power of two of registers"),
        (load("Shape::k32x32b", "double r[2]"), "32-bit values"),
        (load("Shape::k16x32bx2", "float r[2]"), "between its halves"),
        (load("Shape::k16x64b, Packing::kNone, 2", "float r[2]"), "between its halves"),
        ("(void)KMajorTile<12, 128>::kBytes;", "rows come in eights"),
        ("(void)KMajorTile<8, 64>::kBytes;", "the swizzle's width"),
        ("(void)KMajorTile<8, 128, Swizzle::k128Atom32>::kBytes;", "does not lay out"),
        (f"(void)ScaleTile<Mma{{{MXF4}}}, 128, 64>::kBytes;", "a multiple of 4 blocks"),
        (f"(void)ScaleTile<Mma{{{F16}}}, 128, 64>::kBytes;", "only a block-scaled multiply has scales"),
        (
            f"(void)place_of_sum<Mma{{{F16.replace('128', '64')}{STATIONARY}}}>(address, 0, 0);",
            "does not know",
        ),
    ],
    "sm_103a": [
        ("shift_down(address);", LEGAL),
        (multiply(F16 + ", .halve_d = 1"), LEGAL),
        (multiply(I8), "kI8 needs sm_100a or sm_110a"),
    ],
    "sm_110f": [
        (multiply(F16), LEGAL),
        ("shift_down(address);", "shift needs a target with the suffix a"),
        (multiply(F16 + ", .halve_d = 1"), "halve_d needs sm_100 or sm_103"),
        (multiply(I8), "kI8 needs sm_100a or sm_110a"),
    ],
}
CASES["sm_100"] = CASES["sm_120a"] = [
    (describe(F16), LEGAL),
    (
        "if constexpr (nybble::device::compile_target().has(nybble::device::Feature::kTcgen05)) {"
        f" Allocation<32, CtaGroup::kTwo> memory(&address); {multiply(F16 + PAIR)} }}",
        LEGAL,
    ),
    (multiply(F16), "this target has none"),
    ("wait_ld();", "this target has none"),
    (load("Shape::k32x32b", "float r[2]"), "this target has none"),
]


def main():
    cases = CASES[TARGET]
    head = PREAMBLE + "__global__ void kernel(TensorAddress address, SharedDescriptor tile) {\n"
    source = head + "".join(f"{statement}\n" for statement, _ in cases) + "}\n"
    report = nvcc(source, "uses.cu", f"-arch={TARGET}", "-ptx", "-w").stderr
    found = [[] for _ in cases]
    for error in re.split(r"^(?=\S+\(\d+\): error)", report, flags=re.MULTILINE)[1:]:
        line = re.findall(r"^uses\.cu\((\d+)\)|at line (\d+) of uses\.cu", error)[-1]
        found[int("".join(line)) - head.count("\n") - 1].append(error.splitlines()[0])
    wrong = [
        f"{statement}\n  wanted {message}, found {errors}"
        for (statement, message), errors in zip(cases, found, strict=True)
        if (errors if message is LEGAL else not errors or message not in errors[0])
    ]
    assert not wrong, "\n".join(wrong)
    print(f"{sum(message is not LEGAL for _, message in cases)} illegal uses are refused for {TARGET}")


main()
