import pytest
import torch


@pytest.fixture(autouse=True)
def _on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    # With TF32, the least rounding before a convolution would show in the third digit.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield
    torch.cuda.synchronize()
