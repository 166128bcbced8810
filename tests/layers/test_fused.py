"""The kernels that stand in for PyTorch code on a GPU, by Triton's interpreter."""

import copy

import pytest
import torch

from detcap import SearchOptions
from detcap.doctor import Failed, kernels
from detcap.layers import backend, beams, copies
from detcap.layers.steps import SharedProduct
from detcap.modeling.decoders import DecoderSizes, UpDownDecoder
from detcap.modeling.search.beam import beam_search
from detcap.runtime.compare import first_difference
from detcap.structures import Regions
from tests.helpers import HEADS, picture, random_boxes, regions_and_requests, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities


@pytest.fixture
def use_kernels(triton_device, monkeypatch):
    """A function that switches the kernels on or off."""
    return lambda on=True: monkeypatch.setattr(backend, "has_triton", lambda device: on)


def test_the_doctor_has_an_example_of_every_kernel():
    assert {x[0] for x in kernels.fused_examples(torch.float32)} == set(backend.FUSED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_kernel_equals_its_reference(triton_device, use_kernels, dtype):
    use_kernels()
    for name, actual, expected, tolerance in kernels.fused_cases(triton_device, dtype):
        assert first_difference(actual, expected, tolerance, tolerance) is None, name


def test_the_doctor_notices_a_wrong_kernel(triton_device, use_kernels, monkeypatch):
    use_kernels()
    monkeypatch.setattr(
        "detcap.layers.boxes_triton.pairwise_iou", lambda a, b: a[..., :1] * b[0, 0]
    )
    monkeypatch.setattr(kernels, "_boxes", lambda device: [])
    with pytest.raises(Failed, match="pairwise_iou"):
        kernels.check_kernels(triton_device)


def test_a_search_keeps_a_nan_and_has_no_hypothesis_where_there_is_no_choice(
    triton_device, use_kernels
):
    use_kernels()
    log_probs = torch.tensor([[-1, -1, -2.0], [-1, -1, torch.nan]], device=triton_device)[:, None]
    found = beam_search(
        lambda last, state, t: (log_probs.expand(-1, 3, -1), state),
        (log_probs,),
        beam_size=3,
        max_length=1,
    )
    assert found.scores[0].tolist() == [-3, -torch.inf, -torch.inf]
    assert found.actions[0, 0].tolist() == [2, 0] and not found.actions[0, :, -1].any()
    assert found.scores[1, 0].isnan()


def test_more_tensors_than_one_launch_copies(triton_device, use_kernels):
    use_kernels()
    values = [torch.randn(1, 3, n, device=triton_device) for n in range(1, 9)]
    taken = beams.take_each(torch.tensor([[2, 0]], device=triton_device), *values)
    assert all(torch.equal(y, x[:, [2, 0]]) for x, y in zip(values, taken, strict=True))


@pytest.mark.parametrize("decoder", ["UpDownDecoder", "TransformerDecoder"])
@pytest.mark.parametrize("name", ["NBT", pytest.param("CGO", marks=pytest.mark.quality)])
@torch.no_grad()
def test_a_head_finds_the_same_with_kernels(triton_device, use_kernels, name, decoder):
    keys = "MODEL.DEVICE", triton_device.type, "MODEL.CAPTION.PRECISION", "fp32"
    model = tiny_model(*keys, HEADS, [name], "MODEL.CAPTION.DECODER.NAME", decoder)
    regions, requests = regions_and_requests(model, [picture(), picture(1)])
    options = SearchOptions(beam_size=2, max_length=2, n_best=2, repetition_penalty=1)
    found = []
    for on in False, True:
        use_kernels(on)
        found.append(model.caption_heads[name].search(regions, requests._replace(options=options)))
    assert regions.mask.any() and found[0].scores.isfinite().any()
    if name == "CGO":  # the words of an absent hypothesis depend on the order of ties
        found = [x._replace(words=x.words * x.mask[..., None]) for x in found]
    assert first_difference(*found, 1e-4, 1e-4) is None


@pytest.mark.parametrize("on", [False, True])
def test_teacher_forcing_has_the_gradients_of_plain_steps(triton_device, use_kernels, on):
    sizes = DecoderSizes(6, embed=4, hidden=8, attention=5, location=3, dropout=0)
    decoder, mask = UpDownDecoder(sizes, 7).to(triton_device), torch.tensor([[1, 1], [1, 0]]) > 0
    given = torch.randn(2, 2, 6), random_boxes(2, 2), torch.rand(2, 2), mask, mask, mask
    regions = Regions(*(x.to(triton_device) for x in (*given, torch.randn(2, 3, 6))))
    tokens = torch.randint(7, (2, 2, 3), device=triton_device)

    def gradients(outputs):
        return torch.autograd.grad(decoder.logits(outputs).sin().sum(), list(decoder.parameters()))

    use_kernels(False)
    memory, steps = decoder.encode(regions), []
    state = decoder.start(memory, 2, 3)
    for token in tokens.unbind(2):
        decoded, state = decoder.step(memory, decoder.embed(token), state)
        steps.append(decoded.output)
    expected = gradients(torch.stack(steps, 2))
    use_kernels(on)
    actual = gradients(decoder(decoder.encode(regions), decoder.embed(tokens)).output)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_a_shared_product_serves_two_backward_passes():
    matrix, rows = torch.randn(2, 3, 3, requires_grad=True), torch.randn(2, 4, 3)
    product = SharedProduct(matrix)
    ours, plain = product(product(rows).sin()).sum(), ((rows @ matrix.mT).sin() @ matrix.mT).sum()
    expected = torch.autograd.grad(plain, matrix)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(ours, matrix, retain_graph=True), expected)


@torch.no_grad()
def test_weights_that_are_cast_together_give_what_autocast_gives(triton_device, use_kernels):
    use_kernels()
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 1), torch.nn.Linear(4, 4)).to(triton_device)
    table = copy.deepcopy(layers[1].weight)
    x = torch.randn(1, 2, 2, 2, device=triton_device)

    def run():
        larger = torch.nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")
        return torch.nn.functional.linear(layers(larger), table[1:3])

    for _ in range(2):
        with torch.autocast(triton_device.type, torch.float16):
            with copies.cast_together([layers], x) as mode:
                actual = run()
            assert mode is not None and torch.equal(actual, run())
        for weight in table, *layers.parameters():
            weight.data.mul_(2)  # as a fused optimiser does, leaving no trace


def test_scaled_filters(triton_device, use_kernels):
    weight = torch.randn(4, 3, 2, 2, device=triton_device, requires_grad=True)
    scale, found = torch.randn(4, 1, 1, 1, device=triton_device), []
    for on in False, True:
        use_kernels(on)
        filters = copies.scaled_filters(weight, scale, torch.bfloat16)
        assert filters.is_contiguous(memory_format=torch.channels_last)
        found.append((filters, *torch.autograd.grad(filters, weight, filters.detach())))
    torch.testing.assert_close(*found, atol=0, rtol=0)
