import pytest

from supple import SuppleError, Target
from supple.targets.cpu.machine import CPU


@pytest.mark.parametrize(
    "target, message",
    [
        ("llvm -mcpu=pentium9", "unknown .* CPU 'pentium9'; the known ones are"),
        ("llvm -mtriple=riscv64-linux-gnu", "the architectures are x86_64, aarch64"),
        ("llvm -mattr=avx2", "-mattr takes features"),
        ("llvm -num-cores=0", "positive integer"),
        ("llvm -vector-width=64", "128, 256 or 512"),
        ("llvm -speed=11", "no option 'speed'"),
        ("llvm mcpu", "-name=value"),
    ],
)
def test_a_bad_target_is_refused(target, message):
    with pytest.raises(SuppleError, match=message):
        CPU.from_target(Target(target))
