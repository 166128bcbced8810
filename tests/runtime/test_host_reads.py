"""The meta device stands in for a GPU."""

import pytest
import torch

from detcap.runtime.graph_checks import HostReads

HOST, META = torch.tensor([0, 1]), torch.device("meta")


@pytest.mark.parametrize(
    "work, waits",
    [
        (lambda x, i: x[HOST], True),
        (lambda x, i: x[i, HOST], True),
        (lambda x, i: x.index_put_((i,), torch.tensor(1.0)), True),
        (lambda x, i: HOST.to(META), True),
        (lambda x, i: x[i] * torch.tensor(2.0), False),
        (lambda x, i: HOST[HOST].sum().item(), False),
    ],
)
def test_what_crosses_between_host_and_device_is_named(work, waits):
    x, index = torch.zeros(3, 3, device=META), HOST.to(META)
    with HostReads(META) as reads:
        work(x, index)
    assert ("test_host_reads.py" in (reads.first or "")) == waits
