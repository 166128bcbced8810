import pytest
import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import ResNet, build_backbone
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock
from torch.overrides import TorchFunctionMode

from detcap.modeling.backbone.folding import BackboneRunner
from tests.helpers import config, picture, tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def backbone():
    small = "MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.RES2_OUT_CHANNELS", 16
    cfg = config("nbt_R101.yaml", *small, "MODEL.RESNETS.WIDTH_PER_GROUP", 4)
    backbone = build_backbone(cfg).eval()
    for module in backbone.modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.weight.uniform_(0.2, 0.7), module.running_var.uniform_(0.5, 2)
            module.bias.normal_(0, 0.2), module.running_mean.normal_(0, 0.2)
    return backbone


def assert_equals_stock(runner, images):
    stock = runner.backbone.bottom_up(images) | runner.backbone(images)
    torch.testing.assert_close(runner(images), stock, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_folding_equals_stock_and_never_goes_stale(backbone, monkeypatch):
    runner, images = BackboneRunner(backbone), torch.randn(2, 3, 64, 96)
    runner.refresh(CPU)
    with monkeypatch.context() as patch:
        patch.delattr(FrozenBatchNorm2d, "forward")
        runner(images)
    assert_equals_stock(runner, images)
    backbone.bottom_up.res4[1].conv2.weight.mul_(3)
    backbone.bottom_up.stem.conv1.norm.bias.add_(1)
    assert_equals_stock(runner, images)
    runner.refresh(CPU)
    assert_equals_stock(runner, images)


def test_gradients_equal_stock(backbone):
    runner, images = BackboneRunner(backbone.train()), torch.randn(1, 3, 64, 64)
    runner.refresh(CPU)
    trained = [p for p in backbone.bottom_up.parameters() if p.requires_grad]
    grads = [
        torch.autograd.grad(f(images)["p2"].square().mean(), trained) for f in (runner, backbone)
    ]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


def test_a_replaced_module_is_used():
    model, other = tiny_model(), tiny_model()
    before = model([picture()])[0]["instances"].scores
    for each in model, other:
        each.backbone.bottom_up.res3[0].conv1.norm = torch.nn.Identity()
    model.backbone.bottom_up.res3[0].conv1.weight.data.mul_(2)
    other.load_state_dict(model.state_dict())
    other.backbone.bottom_up.stem.register_forward_hook(lambda *_: None)  # so it runs unfolded
    after, expected = (x([picture()])[0]["instances"].scores[:5] for x in (model, other))
    torch.testing.assert_close(after, expected)
    assert not torch.allclose(after, before[:5])


def test_hooks_on_the_backbone_still_fire(backbone):
    runner, seen = BackboneRunner(backbone), []
    backbone.bottom_up.res3[0].conv1.register_forward_hook(lambda *_: seen.append(1))
    runner.refresh(CPU)
    runner(torch.randn(1, 3, 32, 32))
    assert seen == [1]


class StridedPointwise(TorchFunctionMode):
    """Notes whether each strided 1x1 convolution runs channels last."""

    def __init__(self):
        super().__init__()
        self.channels_last = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.conv2d and args[1].shape[2:] == (1, 1) and max(args[3]) > 1:
            self.channels_last.append(args[0].stride(3) > 1 or args[1].stride(3) > 1)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm", ["FrozenBN", "BN"])
@pytest.mark.parametrize("channels, stride", [(2, 2), (4, 2), (7, 3), (8, 2)])
def test_onednn_trains_no_narrow_strided_layer_channels_last(channels, stride, norm):
    """With AVX2 alone, that would corrupt the heap."""
    block = BottleneckBlock(channels, 16, bottleneck_channels=4, stride=stride, norm=norm)
    runner = BackboneRunner(ResNet(BasicStem(3, channels, norm), [[block]]).train())
    runner.refresh(CPU)
    with StridedPointwise() as seen:
        runner(torch.randn(2, 24, 24, 3).permute(0, 3, 1, 2))
    assert seen.channels_last == [channels >= 8]
