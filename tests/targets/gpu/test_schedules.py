"""Every schedule rule against PyTorch. `make check-oclgrind` runs these under a race detector."""

import pytest

from supple import dtypes, pipeline
from supple.kernel.stmt import Allocate
from supple.kernel.walk import launches, statements
from tests.support import check_round_trips
from tests.targets.gpu.rules import FURTHER_TABLES, TABLES
from tests.targets.gpu.support import each_row, slow


@each_row(TABLES)
def test_rule(table, name):
    table.check(name)


@slow
@each_row(FURTHER_TABLES)
def test_further_rule(table, name):
    table.check(name)


def scheduled(table, target):
    return pipeline.Sequential([pipeline.library_dispatch_passes(target), pipeline.legalize_passes(target)])(
        table.module
    )


@pytest.mark.parametrize("title", [*TABLES, "tensor-cores"])
def test_schedules_print_parse_and_save(title):
    module = scheduled((TABLES | FURTHER_TABLES)[title], "cuda -arch=sm_80")
    check_round_trips(module)
    assert all(launches(kernel) for kernel in module.kernels.values())


@pytest.mark.parametrize("title", TABLES)
def test_schedules_keep_to_the_limits_of_a_block(title):
    for kernel in scheduled(TABLES[title], "opencl -max-threads=100 -shared-bytes=16384").kernels.values():
        for launch in launches(kernel):
            buffers = [stmt.buffer for stmt in statements(launch.body) if isinstance(stmt, Allocate)]
            assert launch.body[0].index.extent <= 100
            assert sum(x.size * dtypes.itemsize(x.dtype) for x in buffers if x.scope == "shared") <= 16384
