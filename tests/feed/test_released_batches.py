import json
from pathlib import Path

import grid
import pytest

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "batch_digests.json").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_batches_are_those_that_the_released_code_gave(case, tmp_path):
    assert grid.digests(*case.split("/"), tmp_path / "prepared") == RELEASED[case]
