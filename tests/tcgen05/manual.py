"""The manual shows example.cu as it is, which builds in both of nvcc's passes. tests/sim runs it."""

from compiler import ROOT, TARGET, build

example = (ROOT / "tests/tcgen05/example.cu").read_text()
assert f"```cuda\n{example}```" in (ROOT / "docs/tcgen05.md").read_text(), (
    "docs/tcgen05.md shows another kernel"
)
build(example, "example.cu", "-c", f"-gencode=arch={TARGET.replace('sm', 'compute')},code={TARGET}")
