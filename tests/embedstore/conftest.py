import pytest
import torch


@pytest.fixture(autouse=True)
def two_lanes():
    """`make test` gives each worker one thread, and extraction has a lane for each."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
