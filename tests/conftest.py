import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device to test on, such as cuda")


@pytest.fixture(autouse=True)
def device(request):
    """Each test starts from one seed, in float64, with new tensors on the chosen device."""
    chosen = torch.device(request.config.getoption("--device"))
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    from tests import cases

    cases.DEVICE = chosen
    yield chosen
    torch.set_default_dtype(torch.float32)
