from pathlib import Path

import townsim
from townsim.kernel.guard.paths import TOWNSIM_FOLDER


def test_the_folder_that_a_kernel_may_read_is_the_package_and_no_more():
    assert Path(townsim.__file__).parent == TOWNSIM_FOLDER
