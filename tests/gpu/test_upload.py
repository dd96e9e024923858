import numpy as np
import torch

from nemo_rl.upload import upload


def test_an_upload_does_not_wait_for_the_gpu_and_keeps_its_values():
    device = torch.device("cuda")
    array = np.arange(2**17, dtype=np.int32)
    upload(array, device, torch.int64)  # The first one allocates.
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    uploaded = upload(array, device, torch.int64)
    assert not torch.cuda.current_stream().query()
    array[:] = 0
    assert uploaded.dtype == torch.int64 and uploaded.tolist() == list(range(2**17))
