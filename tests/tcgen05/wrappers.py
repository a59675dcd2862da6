"""Every form that the target has assembles, and is the instruction that cuda::ptx emits, operand for operand.

Each operand is a different constant, so the PTX shows where it went. Where cuda::ptx has no sound wrapper,
the instruction is spelled out as PTX's manual gives it. cuda::ptx builds only for sm_100a and sm_101a.
"""

import re
from itertools import product

from compiler import PREAMBLE, TARGET, build

NUMBER, SUFFIX = int(TARGET[3:-1]), TARGET[-1]
HAS_ORACLE = TARGET in ("sm_100a", "sm_101a")
HAS_I8 = SUFFIX == "a" and NUMBER != 103
HAS_HALVING = NUMBER in (100, 103)

GROUPS = {1: "CtaGroup::kOne", 2: "CtaGroup::kTwo"}
PLAIN = {"f16": "Kind::kF16", "tf32": "Kind::kTf32", "f8f6f4": "Kind::kF8F6F4"} | (
    {"i8": "Kind::kI8"} if HAS_I8 else {}
)
TYPES = {"f16": "kBf16", "tf32": "kTf32", "f8f6f4": "kE4M3", "i8": "kS8"}
SCALED = [
    ("mxf8f6f4", 1, ".kind = Kind::kMxf8F6F4, .m = 128, .n = 64, .a = kE4M3, .scale = kUe8M0, .block = 32"),
    ("mxf4", 2, ".kind = Kind::kMxf4, .m = 128, .n = 64, .a = kE2M1, .scale = kUe8M0, .block = 32"),
    ("mxf4nvf4", 2, ".kind = Kind::kMxf4Nvf4, .m = 128, .n = 64, .a = kE2M1, .scale = kUe8M0, .block = 32"),
    ("mxf4nvf4", 4, ".kind = Kind::kMxf4Nvf4, .m = 128, .n = 64, .a = kE2M1, .scale = kUe4M3, .block = 16"),
]
COLLECTORS = {"fill": "kFill", "use": "kUse", "lastuse": "kLastUse", "discard": "kDiscard"}
# Our operand, cuda::ptx's, and its name for the form.
LEFT = [("SharedDescriptor{2}", "2ULL", ""), ("TensorAddress{2}", "2U", "_tmem_a")]
B = "SharedDescriptor{3}"

HELPERS = r"""
__shared__ uint64_t barrier;
__shared__ TensorAddress slot;
template <int kCount>
struct Registers {
  uint32_t r[kCount];
  __device__ Registers() { for (int i = 0; i < kCount; ++i) r[i] = 1000 + i; }
  __device__ void show() const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("// holds %0;" ::"r"(r[i]));
  }
};
"""


def spelled(instruction, fields, *scale_bytes):
    descriptor = f"instruction_descriptor<Mma{{{fields}}}>({', '.join(scale_bytes)})"
    comment = f'asm volatile("// setp.ne.b32 p, 1, 0; {instruction};" ::"n"(k));'
    return f"{{ constexpr uint32_t k = {descriptor}; {comment} }}"


def housekeeping(group):
    ours, theirs = GROUPS[group], f"cta_group_{group}"
    yield f"alloc<64, {ours}>(&slot);", f"tcgen05_alloc({theirs}, &slot.bits, 64);"
    yield f"relinquish_alloc_permit<{ours}>();", f"tcgen05_relinquish_alloc_permit({theirs});"
    yield f"commit<{ours}>(&barrier);", f"tcgen05_commit({theirs}, &barrier);"
    yield f"commit<{ours}>(&barrier, 3);", f"tcgen05_commit_multicast({theirs}, &barrier, 3);"
    if SUFFIX == "a":
        yield f"shift_down<{ours}>({{1}});", f"tcgen05_shift_down({theirs}, 1);"
    shapes = {
        "k128x256b": "128x256b",
        "k4x256b": "4x256b",
        "k128x128b": "128x128b",
        "k32x128b": "32x128b_warpx4",
    }
    shapes |= {"k64x128bWarps02And13": "64x128b_warpx2_02_13", "k64x128bWarps01And23": "64x128b_warpx2_01_23"}
    widenings = {"kNone": "", "kFrom6Bits": "_b8x16_b6x16_p32", "kFrom4Bits": "_b8x16_b4x16_p64"}
    for shape, widen in product(shapes, widenings):
        yield (
            f"cp<CopyShape::{shape}, {ours}, Widen::{widen}>({{1}}, {{2}});",
            f"tcgen05_cp_{shapes[shape]}{widenings[widen]}({theirs}, 1, 2);",
        )
    yield f"dealloc<64, {ours}>({{1}});", f"tcgen05_dealloc({theirs}, 1, 64);"


def transfers():
    for name in ("wait_ld", "wait_st", "fence_before_thread_sync", "fence_after_thread_sync"):
        yield f"{name}();", f"tcgen05_{name}();"
    yield "fence_shared_stores();", "fence_proxy_async(space_shared);"
    least = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
    for shape, count, packs in product(least, [2**n for n in range(8)], (False, True)):
        if count < least[shape]:
            continue
        split = (", 12", ", n32_t<12>()") if shape == "16x32bx2" else ("", "")
        form = f"<Shape::k{shape}, Packing::{'k16Bits' if packs else 'kNone'}{split[0]}>"
        scope = f"{{ Registers<{count}> x; %s; }}"
        yield (
            scope % f"ld{form}(x.r, {{1}}); x.show()",
            scope % f"tcgen05_ld_{shape}{'_pack_16b' * packs}(x.r, 1{split[1]}); x.show()",
        )
        yield (
            scope % f"st{form}({{1}}, x.r)",
            scope % f"tcgen05_st_{shape}{'_unpack_16b' * packs}(1{split[1]}, x.r)",
        )


def plain_multiplies(group):
    words = ", ".join(str(10 + i) for i in range(4 * group))
    for kind, (a, their_a, in_memory) in product(PLAIN, LEFT):
        fields = f".kind = {PLAIN[kind]}, .m = 128, .n = 64, .a = {TYPES[kind]}, .group = {GROUPS[group]}"
        for masks, halves in product(
            (False, True), (False, True)[: 1 + (HAS_HALVING and kind in ("f16", "tf32"))]
        ):
            mma = f"Mma{{{fields}{', .halve_d = 11' * halves}}}"
            yield (
                f"mma<{mma}>({{1}}, {a}, {B}, true{f', DisabledLanes<{GROUPS[group]}>{{{words}}}' * masks});",
                f"tcgen05_mma{in_memory}(kind_{kind}, cta_group_{group}, 1, {their_a}, 3, "
                f"instruction_descriptor<{mma}>(), {f'{{{words}}}, ' * masks}"
                f"true{', n32_t<11>()' * halves});",
            )
        for use, collector in COLLECTORS.items():
            name = f"tcgen05.mma.cta_group::{group}.kind::{kind}.collector::a::{use}"
            yield (
                f"mma<Mma{{{fields}, .collector = Collector::{collector}}}>({{1}}, {a}, {B}, true);",
                spelled(f"{name} [1], {'[2]' if in_memory else 2}, 3, %0, p", fields),
            )


def scaled_multiplies(group):
    for (kind, vector, fields), (a, _, in_memory), use in product(SCALED, LEFT, ["", *COLLECTORS]):
        fields += f", .group = {GROUPS[group]}, .collector = Collector::{COLLECTORS.get(use, 'kNone')}"
        a_byte, b_byte = {1: "31", 2: "20", 4: "00"}[vector]
        ours = f"mma<Mma{{{fields}}}>({{1}}, {a}, {B}, Scales{{4, {a_byte}}}, Scales{{8, {b_byte}}}, true);"
        if in_memory:  # cuda::ptx's wrappers of this name take a descriptor.
            name = f"tcgen05.mma.cta_group::{group}.kind::{kind}.block_scale.scale_vec::{vector}X"
            yield (
                ours,
                spelled(
                    f"{name}{use and f'.collector::a::{use}'} [1], [2], 3, %0, [4], [8], p",
                    fields,
                    a_byte,
                    b_byte,
                ),
            )
        else:
            yield (
                ours,
                (
                    f"tcgen05_mma_block_scale_vec_{vector}x{use and f'_collector_a_{use}'}("
                    f"kind_{kind}, cta_group_{group}, 1, 2, 3, "
                    f"instruction_descriptor<Mma{{{fields}}}>({a_byte}, {b_byte}), 4, 8, true);"
                ),
            )


def weight_stationary_multiplies():
    kinds = list(PLAIN)
    for (a, their_a, in_memory), masks in product(LEFT, (False, True)):
        # Each kind meets each buffer and each use, though not in every pairing.
        for buffer, (turn, use) in product(range(4), enumerate(COLLECTORS)):
            kind = kinds[(buffer + turn) % len(kinds)]
            fields = f".kind = {PLAIN[kind]}, .m = 32, .n = 64, .a = {TYPES[kind]}, .weight_stationary = true"
            mma = f"Mma{{{fields}, .collector = Collector::{COLLECTORS[use]}, .collector_buffer = {buffer}}}"
            yield (
                f"mma<{mma}>({{1}}, {a}, {B}, false{', ZeroColumns{.shift = 5}' * masks});",
                f"tcgen05_mma_ws{in_memory}_collector_b{buffer}_{use}(cta_group_1, kind_{kind}, "
                f"1, {their_a}, 3, instruction_descriptor<{mma}>(), false{', 5ULL << 56' * masks});",
            )
    fields = ".kind = Kind::kF16, .m = 32, .n = 64, .a = kF16, .weight_stationary = true"
    yield (
        f"mma<Mma{{{fields}}}>({{1}}, SharedDescriptor{{2}}, {B}, true);",
        spelled("tcgen05.mma.ws.cta_group::1.kind::f16 [1], 2, 3, %0, p", fields),
    )


def kernel(name, statements):
    body = "".join(f'asm volatile("// form" ::: "memory");\n{statement}\n' for statement in statements)
    return f'extern "C" __global__ void {name}() {{\n{body}}}\n'


def instructions(ptx, name):
    """Each form's assembly, with constants in place and other registers numbered in order."""
    body = ptx.split(f".entry {name}(")[1].split(".entry")[0]
    constants = dict(re.findall(r"mov\.[ub]\d+\s+(%\w+), (\S+);", body))
    for form in body.split("// form")[1:]:
        text = "".join(re.findall(r"// begin inline asm(.*?)// end inline asm", form, re.DOTALL))
        text = re.sub(r"%\w+", lambda found: constants.get(found[0], found[0]), text).replace(
            "PRED_enable_input_d", "p"
        )
        for index, register in enumerate(dict.fromkeys(re.findall(r"%\w+", text))):
            text = re.sub(rf"{register}\b", f"r{index}", text)
        yield ["".join(line.split()) for line in re.findall(r"(?:setp|tcgen05|fence|holds)\b[^;]*", text)]


def main():
    # A kernel keeps to one CTA group.
    kernels = {f"group{n}": [*housekeeping(n), *plain_multiplies(n), *scaled_multiplies(n)] for n in GROUPS}
    kernels |= {"transfers": list(transfers()), "stationary": list(weight_stationary_multiplies())}
    ours = "".join(kernel(f"our_{name}", [form[0] for form in forms]) for name, forms in kernels.items())
    ours += "".join(
        kernel(f"scoped{n}", [f"Allocation<32, {group}> memory(&slot);"]) for n, group in GROUPS.items()
    )
    ptx = build(PREAMBLE + HELPERS + ours, "ours.cu", f"-arch={TARGET}", "-ptx", "-o", "-")
    assert ".local" not in ptx, "registers pass through local memory"
    build(ptx, "ours.ptx", f"-arch={TARGET}", "-cubin", "-Xptxas=-O0")
    for name, forms in kernels.items():
        found = list(instructions(ptx, f"our_{name}"))
        assert len(found) == len(forms), name
        assert all(found), name
    print(f"{sum(map(len, kernels.values()))} forms assemble for {TARGET}")
    if not HAS_ORACLE:
        return
    theirs = "".join(kernel(f"their_{name}", [form[1] for form in forms]) for name, forms in kernels.items())
    header = "#include <cuda/ptx>\nusing namespace cuda::ptx;\n"
    oracle = build(header + PREAMBLE + HELPERS + theirs, "theirs.cu", f"-arch={TARGET}", "-ptx", "-o", "-")
    for name, forms in kernels.items():
        pairs = zip(
            forms, instructions(ptx, f"our_{name}"), instructions(oracle, f"their_{name}"), strict=True
        )
        for form, found, wanted in pairs:
            assert found == wanted, f"{form[0]}\nemits {found}\nand not {wanted}"
    print("and are those of cuda::ptx")


main()
